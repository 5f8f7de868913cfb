"""Detects `@limiter.limit` above a route's decorator, where the route would bypass it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import cast
from weakref import WeakKeyDictionary

from starlette.applications import Starlette
from starlette.routing import Router

from ratelimit_asgi._support.introspection import iterate_caller_namespaces
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.rules.rule import Rule

from .route_rules import ROUTE_RULES_ATTRIBUTE

_rules_by_function: WeakKeyDictionary[object, list[Rule]] = WeakKeyDictionary()


def reject_routed_endpoint(endpoint: Callable[..., object]) -> None:
    """Raise `ConfigError` if a route decorator has just registered `endpoint`.

    This searches the apps and routers in the function's module and in the calling frames.
    """
    functions = list(_iterate_unwrapped(endpoint))
    namespaces = [
        getattr(functions[-1], "__globals__", {}),
        *iterate_caller_namespaces(__package__),
    ]
    for router in _iterate_routers(namespaces):
        for route in router.routes[-1:]:
            function = getattr(route, "endpoint", None)
            if any(function is other for other in functions) and not _is_bound(
                function, namespaces
            ):
                raise ConfigError(
                    f"@limiter.limit is above the route decorator of {function!r}, so the route "
                    "would have no limit; swap them, so that @app.get(...) is on top"
                )


def record_decoration(endpoint: Callable[..., object], rules: Sequence[Rule]) -> None:
    """Record that `endpoint` was wrapped with `rules`, for `list_wrapping_rules`."""
    for function in _iterate_unwrapped(endpoint):
        with suppress(TypeError):  # Not every callable is hashable or has weak references.
            _rules_by_function.setdefault(function, []).extend(rules)


def list_wrapping_rules(endpoint: object) -> list[Rule]:
    """Return the rules of the decorators around `endpoint`, which do not apply to it directly."""
    with suppress(TypeError):
        return _rules_by_function.get(endpoint, [])
    return []


def _iterate_unwrapped(function: object) -> Iterator[object]:
    """Yield `function` and those that it wraps, up to one that already has limits."""
    while function is not None:
        yield function
        wrapped = getattr(function, "__wrapped__", None)
        rules = getattr(function, ROUTE_RULES_ATTRIBUTE, None)
        function = wrapped if rules is getattr(wrapped, ROUTE_RULES_ATTRIBUTE, None) else None


def _iterate_routers(namespaces: Iterable[Mapping[str, object]]) -> Iterator[Starlette | Router]:
    for namespace in namespaces:
        attributes = getattr(namespace.get("self"), "__dict__", {})
        for value in [*chain(namespace.values(), attributes.values())]:
            # `isinstance` would evaluate lazy proxies.
            if issubclass(type(value), (Starlette, Router)):
                yield cast(Starlette | Router, value)


def _is_bound(function: object, namespaces: Iterable[Mapping[str, object]]) -> bool:
    """Return whether `function` has a name already, which rules out the `@` syntax.

    An explicit call on such a function may be meant to serve it both with and without a limit.
    """
    name = getattr(function, "__name__", "")
    return any(namespace.get(name) is function for namespace in namespaces)
