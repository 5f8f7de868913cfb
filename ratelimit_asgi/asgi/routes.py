"""Traverses an app's routes, to find the full path templates that a request's scope lacks."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.routing import Host, Mount, Router, compile_path
from starlette.types import Scope
lazy from fastapi.routing import iter_route_contexts

from ratelimit_asgi.rules.paths import get_route_path

_MAX_LAYER_COUNT = 200


@dataclass(frozen=True, eq=False)
class RouteInfo:
    """A route or a mount, at one of the paths where the app serves it."""

    route: object
    """The route with the prefixes and dependencies of the routers that include it."""
    original: object
    """The route as it was declared."""
    path: str
    host: Host | None
    mounts: tuple[RouteInfo, ...]
    """The mounts that contain it, the outermost first."""

    @property
    def is_mount(self) -> bool:
        """Whether it forwards to another app."""
        return isinstance(self.original, Mount | Host)

    @property
    def template(self) -> str:
        """The host, if any, and the full path template."""
        return f"{self.host.host if self.host else ''}{self.path}"

    @property
    def label(self) -> str:
        """The template and methods, which distinguish routes that share a template."""
        methods = ",".join(sorted(getattr(self.route, "methods", None) or ()))
        return f"{self.template} {methods}".rstrip()

    @property
    def app(self) -> object:
        """The ASGI app that serves it, including its own middleware."""
        return getattr(self.route, "app", None)

    @property
    def endpoint(self) -> object:
        """The value that a router stores in `scope["endpoint"]` when it selects this route."""
        return getattr(self.route, "app" if self.is_mount else "endpoint", self)

    def matches(self, scope: Scope, root_path: str | None) -> bool:
        """Return whether the request `scope` is for this route, in an app under `root_path`."""
        if self.host:
            hostname = re.sub(r":\d*$", "", Headers(scope=scope).get("host", ""))
            if not self.host.host_regex.match(hostname):
                return False
        return bool(self._path_regex.match(get_route_path(scope, root_path)))

    @cached_property
    def _path_regex(self) -> re.Pattern[str]:
        # A mount and a route may give their parameters the same name.
        numbers = count()
        path = re.sub(r"\{\w+", lambda _: f"{{p{next(numbers)}", self.path)
        return compile_path(f"{path}/{{rest:path}}" if self.is_mount else path or "/")[0]


def iterate_wrapped_apps(app: object) -> Iterator[object]:
    """Yield `app` and each app that it wraps as `.app`, up to the first that has routes."""
    for _ in range(_MAX_LAYER_COUNT):
        if app is not None:
            yield app
        if app is None or isinstance(app, Starlette | Router):
            return
        app = getattr(app, "app", None)


def iterate_layers(app: object) -> Iterator[object]:
    """Yield `app` and the middleware inside it, outermost first, up to its router."""
    for layer in iterate_wrapped_apps(app):
        yield layer
        if isinstance(layer, Starlette):
            # Starlette does the same at its first call.
            layer.middleware_stack = layer.middleware_stack or layer.build_middleware_stack()
            yield from iterate_layers(layer.middleware_stack)


def get_app_root_path(app: object) -> str | None:
    """Return the `root_path` with which a FastAPI app inside `app` overrides the server's."""
    for layer in iterate_wrapped_apps(app):
        if isinstance(layer, Starlette):
            return getattr(layer, "root_path", None) or None
    return None


def iterate_routes(app: object, mounts: tuple[RouteInfo, ...] = ()) -> Iterator[RouteInfo]:
    """Yield each route and mount of an app or router below `mounts`, in matching order."""
    routers = (
        layer for layer in iterate_wrapped_apps(app) if isinstance(layer, Starlette | Router)
    )
    routes = next((router.routes for router in routers), [])
    prefix, host = (mounts[-1].path, mounts[-1].host) if mounts else ("", None)
    for route in iter_route_contexts(routes) if "fastapi" in sys.modules else routes:
        original = getattr(route, "original_route", route)
        path = prefix + (getattr(route, "path", None) or "")
        info = RouteInfo(
            route, original, path, original if isinstance(original, Host) else host, mounts
        )
        yield info
        if info.is_mount and all(original is not mount.original for mount in mounts):
            yield from iterate_routes(info.app, (*mounts, info))


def find_current_routes(scope: Scope) -> list[RouteInfo]:
    """Return each occurrence in the app of the route or mount that is serving `scope`."""
    routes = list(iterate_routes(scope.get("router")))
    route = scope.get("route")
    return (
        _select_current_routes(scope, routes)
        or _select_current_routes(scope, _iterate_hidden_routes(scope, routes))
        or [RouteInfo(route, route, getattr(route, "path", "/*"), None, ())]
    )


def get_mount_label(middleware: object, scope: Scope) -> str:
    """Return the label of the first mount or route that has `middleware`, or "" at the root."""
    if "router" not in scope:
        return ""
    routes = find_current_routes(scope)
    owners = [route for route in routes if middleware in iterate_wrapped_apps(route.app)]
    return (owners or routes)[0].label


def _select_current_routes(scope: Scope, routes: Iterable[RouteInfo]) -> list[RouteInfo]:
    # Not every router sets `scope["route"]`, so it may be missing, or be an outer mount.
    candidates = [route for route in routes if route.endpoint is scope.get("endpoint")]
    return [route for route in candidates if route.original is scope.get("route")] or candidates


def _iterate_hidden_routes(scope: Scope, routes: list[RouteInfo]) -> Iterator[RouteInfo]:
    """Yield the routes of the current app, which an opaque wrapper hides from its parent."""
    parents = {mount for route in routes for mount in route.mounts}
    opaque_mounts = [route for route in routes if route.is_mount and route not in parents]
    root_path = scope.get("app_root_path")
    entered = [mount.endpoint for mount in opaque_mounts if mount.matches(scope, root_path)]
    if not entered:
        yield from iterate_routes(scope.get("app"))
        return
    for mount in opaque_mounts:
        if mount.endpoint is entered[0]:
            yield from iterate_routes(scope.get("app"), (*mount.mounts, mount))
