"""The decorator behind `limiter.limit`, for FastAPI and Starlette endpoints."""

import inspect
import re
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial, wraps
from importlib.util import find_spec
from typing import Any, NamedTuple, cast

from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.routing import get_name

from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.rules.rule import Rule

from .decorator_order import record_decoration, reject_routed_endpoint
from .dependency import build_dependency
from .enforcer import Enforcer
from .route_rules import ROUTE_RULES_ATTRIBUTE, RouteRules
from .starlette_route import call_async_endpoint, call_sync_endpoint

type Endpoint = Callable[..., object]

_DECORATION_ATTRIBUTE = "_ratelimit_decoration"


class _Decoration(NamedTuple):
    """What `wrapper` adds to `endpoint`. Other decorators copy it, but are not `wrapper`."""

    wrapper: Endpoint
    endpoint: Endpoint
    route_rules: RouteRules


def decorate_endpoint(enforcer: Enforcer, rules: Sequence[Rule], endpoint: object) -> object:
    """Return a wrapper of `endpoint` that has `enforcer` apply `rules` before each call."""
    if isinstance(endpoint, staticmethod | classmethod):
        return type(endpoint)(cast(Endpoint, decorate_endpoint(enforcer, rules, endpoint.__func__)))
    if isinstance(endpoint, HTTPConnection):
        raise ConfigError("@limiter.limit has no limit; write @limiter.limit('5/minute')")
    if not callable(endpoint) or isinstance(endpoint, type):
        raise ConfigError(f"@limiter.limit decorates a function or a method, not {endpoint!r}")
    reject_routed_endpoint(endpoint)
    record_decoration(endpoint, rules)
    function: Endpoint = endpoint
    inner: _Decoration | None = getattr(endpoint, _DECORATION_ATTRIBUTE, None)
    if inner and inner.wrapper is endpoint and inner.route_rules.enforcer is enforcer:
        # Stacked decorators form one check, so that a refusal by one charges none of them.
        rules, function = [*rules, *inner.route_rules.rules], inner.endpoint
    route_rules = RouteRules(enforcer, rules)
    all_rules = (route_rules, *getattr(function, ROUTE_RULES_ATTRIBUTE, ()))
    parameter_name = f"ratelimit_charge_{len(all_rules)}"

    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    # A delayed request must not occupy one of the few worker threads. On FastAPI it waits in the
    # dependency, and on Starlette in an asynchronous wrapper.
    may_delay = any(limit.delays_hits for rule in rules for limit in rule.limits)
    avoids_threads = may_delay and _takes_only_request(signature)
    wrapper = wraps(function)(_build_wrapper(route_rules, function, parameter_name, avoids_threads))
    route_rules.wrapper = wrapper
    wrapper.__name__ = get_name(function)
    vars(wrapper)[ROUTE_RULES_ATTRIBUTE] = all_rules
    vars(wrapper)[_DECORATION_ATTRIBUTE] = _Decoration(wrapper, function, route_rules)
    if find_spec("fastapi"):
        # FastAPI then enforces the rules as the last dependency. Starlette ignores the signature.
        dependency = build_dependency(route_rules)
        added = inspect.Parameter(
            parameter_name, inspect.Parameter.KEYWORD_ONLY, default=dependency
        )
        parameters = [*signature.parameters.values(), added]
        parameters.sort(key=lambda parameter: parameter.kind)
        vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)
    return wrapper


def _takes_only_request(signature: inspect.Signature) -> bool:
    """Return whether the only required parameter in `signature` can take a request."""
    annotations = [
        parameter.annotation
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty and parameter.name not in {"self", "cls"}
    ]
    return len(annotations) == 1 and (
        annotations[0] is signature.empty
        or bool(re.search("Request|Connection", str(annotations[0])))
    )


def _build_wrapper(
    route_rules: RouteRules, endpoint: Endpoint, parameter_name: str, avoids_threads: bool
) -> Endpoint:
    """Return the wrapper. Only FastAPI passes `parameter_name`, after it has enforced the rules."""
    target = endpoint
    while isinstance(target, partial):
        target = target.func
    bodies = [target, inspect.unwrap(target), type(target).__call__]
    is_async = any(map(inspect.iscoroutinefunction, bodies))
    # FastAPI recognizes a generator by `__wrapped__`, and expects it from a synchronous call.
    is_generator = any(
        inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body) for body in bodies
    )
    call_async = cast(
        Callable[..., Awaitable[object]],
        endpoint if is_async else partial(run_in_threadpool, endpoint),
    )

    async def async_wrapper(*args: object, **kwargs: Any) -> object:
        if (context := kwargs.pop(parameter_name, None)) is None:
            connection = _find_connection(route_rules, endpoint, args, kwargs)
            return await call_async_endpoint(
                route_rules, connection, partial(call_async, *args, **kwargs)
            )
        try:
            result = await call_async(*args, **kwargs)
        except BaseException:
            context.watch_exit()
            raise
        if context.reservations or isinstance(result, Response):
            return context.handle_result(result)
        return result

    def sync_wrapper(*args: object, **kwargs: Any) -> object:
        if (context := kwargs.pop(parameter_name, None)) is None:
            connection = _find_connection(route_rules, endpoint, args, kwargs)
            return call_sync_endpoint(route_rules, connection, partial(endpoint, *args, **kwargs))
        try:
            return context.handle_result(endpoint(*args, **kwargs))
        except BaseException:
            context.watch_exit()
            raise

    return async_wrapper if is_async or (avoids_threads and not is_generator) else sync_wrapper


def _find_connection(
    route_rules: RouteRules, endpoint: Endpoint, args: Iterable[object], kwargs: dict[str, object]
) -> HTTPConnection | None:
    """Return the connection among the arguments. Only a disabled limiter tolerates its absence."""
    for argument in *args, *kwargs.values():
        if isinstance(argument, HTTPConnection):
            return argument
    if route_rules.enforcer.enabled:
        raise ConfigError(
            f"{endpoint!r} has @limiter.limit but was called with no request; "
            "outside a route, use `with limiter.acquire(...)`"
        )
    return None
