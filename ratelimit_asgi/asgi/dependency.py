"""The FastAPI dependency behind `limiter.depends`, which the decorator uses too."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from inspect import Parameter, Signature, markcoroutinefunction

from starlette.background import BackgroundTask
from starlette.requests import HTTPConnection
from starlette.responses import Response
lazy from fastapi import BackgroundTasks, Depends

from ratelimit_asgi._support.introspection import (
    ROUTE_EXIT_STACK_KEY,
    has_route_exit_stack,
    push_exit_callback,
)
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.rules.rule import Dependency

from .charge import CONTEXT_KEY
from .context import MiddlewareContext, RequestContext
from .headers import add_limit_headers, get_limit_headers
from .resolver import NO_INJECTED_VALUES, InjectedValues
from .responses import RateLimitExceeded
from .route_context import RouteContext
from .route_rules import ROUTE_RULES_ATTRIBUTE, RouteRules

type _Function = Callable[..., Awaitable[RequestContext]]


def build_dependency(route_rules: RouteRules) -> object:
    """Return a `Depends` that enforces `route_rules`, and whose value is the request's `Charge`."""
    rules = route_rules.rules
    function = _build_function(route_rules)
    parameters = [
        Parameter("connection", Parameter.KEYWORD_ONLY, annotation=HTTPConnection),
        Parameter("response", Parameter.KEYWORD_ONLY, annotation=Response),
    ]
    if any(not rule.limits or any(limit.holds_slot for limit in rule.limits) for rule in rules):
        parameters.append(Parameter("tasks", Parameter.KEYWORD_ONLY, annotation=BackgroundTasks))
    if dependencies := {
        f"{dependency.option}_{index}": dependency
        for index, rule in enumerate(rules)
        for dependency in rule.list_dependencies()
    }:
        function = _collect_injected_values(function, dependencies)
        parameters += [
            Parameter(name, Parameter.KEYWORD_ONLY, default=dependency.depends)
            for name, dependency in dependencies.items()
        ]
    if route_rules.wrapper is None and any(rule.count_if for rule in rules):
        function = _require_middleware(function)
    dependency_function = function if has_route_exit_stack() else _supply_exit_stack(function)
    vars(dependency_function).update(
        {"__signature__": Signature(parameters), ROUTE_RULES_ATTRIBUTE: (route_rules,)}
    )
    # FastAPI would otherwise infer the scope for each request.
    return Depends(dependency_function, scope="request" if has_route_exit_stack() else None)


def _build_function(route_rules: RouteRules) -> _Function:
    enforcer = route_rules.enforcer

    async def rate_limit(
        connection: HTTPConnection,
        response: Response,
        tasks: BackgroundTasks | None = None,
        injected: InjectedValues = NO_INJECTED_VALUES,
    ) -> RequestContext:
        scope = connection.scope
        match, is_outermost = route_rules.match_request(scope)
        context: RequestContext
        if CONTEXT_KEY not in scope or not (context := scope[CONTEXT_KEY]).is_active(response):
            stack = scope[ROUTE_EXIT_STACK_KEY]
            if is_outermost:
                # The decorator sees any exception, so it adds the exit callback if needed.
                context = scope[CONTEXT_KEY] = RouteContext(response, stack)
            else:
                context = scope[CONTEXT_KEY] = RouteContext(response, None)
                push_exit_callback(stack, context.exit_route)
        admitted = enforcer.enforce(match, context, scope, connection, injected)
        while admitted is not True:
            if admitted is False:
                raise RateLimitExceeded(enforcer.responder, context.results[-1])
            admitted = enforcer.resume(await admitted, context, connection)
        if type(context) is RouteContext:
            # In place, because `response.headers` is a view of this list.
            if headers := response.raw_headers:
                headers[:] = add_limit_headers(headers, context.results)
            else:
                headers += get_limit_headers(context.results)
            if context.reservations:
                context.default_status = getattr(scope.get("route"), "status_code", None) or 200
                if tasks is not None:
                    # FastAPI calls `exit_route` only after the background tasks.
                    tasks.tasks.insert(0, BackgroundTask(context.finish))
        return context

    return rate_limit


def _collect_injected_values(function: _Function, dependencies: dict[str, Dependency]) -> _Function:
    """Wrap `function`, to pass it the arguments named in `dependencies` as `injected`."""

    def rate_limit(**arguments: object) -> Awaitable[RequestContext]:
        injected = {dependency: arguments.pop(name) for name, dependency in dependencies.items()}
        return function(**arguments, injected=injected)

    return markcoroutinefunction(rate_limit)


def _require_middleware(function: _Function) -> _Function:
    """Wrap `function`, to raise unless a middleware sees the response."""

    def rate_limit(connection: HTTPConnection, **arguments: object) -> Awaitable[RequestContext]:
        if not isinstance(connection.scope.get(CONTEXT_KEY), MiddlewareContext):
            raise ConfigError(
                "count_if needs the response's status, which a dependency cannot see; add "
                "app.add_middleware(RateLimitMiddleware, limiter=limiter), or use @limiter.limit"
            )
        return function(connection=connection, **arguments)

    return markcoroutinefunction(rate_limit)


def _supply_exit_stack(function: _Function) -> Callable[..., AsyncIterator[RequestContext]]:
    """Wrap `function` in a `yield` dependency that supplies the exit stack which it needs."""

    async def rate_limit(
        connection: HTTPConnection, **arguments: object
    ) -> AsyncIterator[RequestContext]:
        async with AsyncExitStack() as stack:
            connection.scope[ROUTE_EXIT_STACK_KEY] = stack
            yield await function(connection=connection, **arguments)

    return rate_limit
