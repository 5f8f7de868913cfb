"""Lets a browser read refusals and limit headers, wherever the app's `CORSMiddleware` is."""

from collections.abc import Iterable
from functools import cached_property, partial

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope, Send

from ratelimit_asgi._support.introspection import add_cors_exposed_headers, iterate_calling_objects

from .headers import HEADER_NAMES
from .routes import RouteInfo, get_app_root_path, iterate_layers, iterate_routes

EXPOSED_HEADERS = ", ".join(("Retry-After", *HEADER_NAMES))


class InnerCors:
    """The CORS layers inside `app`, which a refusal by the middleware around `app` bypasses."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._root_path = app, get_app_root_path(app)
        self._app_layers = _expose_headers_in(iterate_layers(app))

    def wrap_send(self, scope: Scope, send: Send) -> Send:
        """Return `send`, wrapped by the first CORS layer that the request would have reached."""
        for name, _ in scope["headers"]:
            if name == b"origin" and (layer := self._find_layer(scope)):
                return partial(layer.send, send=send, request_headers=Headers(scope=scope))
        return send

    def _find_layer(self, scope: Scope) -> CORSMiddleware | None:
        if self._app_layers:
            return self._app_layers[0]
        entered: tuple[RouteInfo, ...] = ()
        for mount in self._mounts:
            if mount.mounts == entered and mount.matches(scope, self._root_path):
                if layers := _expose_headers_in(iterate_layers(mount.endpoint)):
                    return layers[0]
                entered += (mount,)
        return None

    @cached_property
    def _mounts(self) -> list[RouteInfo]:
        return [route for route in iterate_routes(self._app) if route.is_mount]


def expose_limit_headers(scope: Scope) -> None:
    """Make the CORS layers that the request `scope` has passed through expose the limit headers."""
    _expose_headers_in([*iterate_calling_objects(), *iterate_layers(scope.get("app"))])


def is_preflight(scope: Scope) -> bool:
    """Return whether the `OPTIONS` request `scope` is a CORS preflight."""
    return {b"origin", b"access-control-request-method"} <= {name for name, _ in scope["headers"]}


def _expose_headers_in(candidates: Iterable[object]) -> list[CORSMiddleware]:
    layers = [layer for layer in candidates if isinstance(layer, CORSMiddleware)]
    for layer in layers:
        add_cors_exposed_headers(layer, EXPOSED_HEADERS)
    return layers
