"""Calls a decorated endpoint on Starlette, which has no dependencies to enforce its rules."""

from collections.abc import Awaitable, Callable

from anyio import from_thread
from starlette.requests import HTTPConnection
from starlette.websockets import WebSocket

from ratelimit_asgi.errors import ConfigError

from .charge import CONTEXT_KEY
from .responses import RateLimitExceeded
from .route_context import RouteContext
from .route_rules import RouteRules


async def call_async_endpoint(
    route_rules: RouteRules,
    connection: HTTPConnection | None,
    endpoint: Callable[[], Awaitable[object]],
) -> object:
    """Enforce `route_rules` on `connection`, if there is one, and return the response."""
    entered = None if connection is None else await _enter_route(route_rules, connection)
    if not isinstance(entered, RouteContext):
        return entered or await endpoint()
    try:
        result = await endpoint()
    except BaseException as error:
        await entered.exit_route(None, error, None)
        raise
    return await entered.finish_starlette_route(result)


def call_sync_endpoint(
    route_rules: RouteRules, connection: HTTPConnection | None, endpoint: Callable[[], object]
) -> object:
    """Do the same as `call_async_endpoint`, from the worker thread in which `endpoint` runs."""
    entered = None if connection is None else from_thread.run(_enter_route, route_rules, connection)
    if not isinstance(entered, RouteContext):
        return entered or endpoint()
    try:
        result = endpoint()
    except BaseException as error:
        from_thread.run(entered.exit_route, None, error, None)
        raise
    return from_thread.run(entered.finish_starlette_route, result)


async def _enter_route(
    route_rules: RouteRules, connection: HTTPConnection
) -> RouteContext | RateLimitExceeded | None:
    """Enforce the rules. Return the context if it is new, so that the caller must finish it.

    A router with no app around it handles no exception, so there a refusal is returned, to be
    used as the response.
    """
    if any(rule.list_dependencies() for rule in route_rules.rules):
        raise ConfigError("Depends(...) needs a FastAPI route; give a function of the request")
    scope, enforcer = connection.scope, route_rules.enforcer
    context, new_context = scope.get(CONTEXT_KEY), None
    if context is None or context.is_finished:
        context = new_context = scope[CONTEXT_KEY] = RouteContext()
    match, _ = route_rules.match_request(scope)
    admitted = enforcer.enforce(match, context, scope, connection)
    while not isinstance(admitted, bool):
        admitted = enforcer.resume(await admitted, context, connection)
    if admitted:
        return new_context
    refusal = RateLimitExceeded(enforcer.responder, context.results[-1])
    if "app" in scope:
        raise refusal
    if isinstance(connection, WebSocket):
        await refusal(scope, connection.receive, connection.send, connection)
    return refusal
