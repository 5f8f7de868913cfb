"""Adds the refusal responses and the limit headers to FastAPI's OpenAPI schema."""

import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple, Protocol, cast

from starlette.applications import Starlette
from starlette.types import ASGIApp

from ratelimit_asgi.asgi.enforcer import Enforcer
from ratelimit_asgi.asgi.routes import iterate_routes, iterate_wrapped_apps
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.rules.methods import normalize_method

from .inventory import RouteEntry, RouteInventory

type JsonObject = dict[str, Any]
"""FastAPI's type for a schema, which an app may extend freely."""


class _FastAPIApp(Protocol):
    """The attributes of `FastAPI` that this module uses. FastAPI is an optional dependency."""

    openapi: Callable[[], JsonObject]
    middleware_stack: ASGIApp | None


class _Header(NamedTuple):
    """The documentation of one response header."""

    name: str
    json_type: str
    description: str


_LIMIT_HEADERS = (
    _Header("X-RateLimit-Limit", "integer", "The capacity of the most restrictive limit."),
    _Header("X-RateLimit-Remaining", "integer", "The remaining capacity of that limit."),
    _Header("X-RateLimit-Reset", "integer", "When that limit is fully reset, in Unix seconds."),
    _Header("RateLimit", "string", "For each limit, the available units (a) and seconds (w)."),
    _Header("RateLimit-Policy", "string", "For each limit, the amount (q) and period seconds (w)."),
)
_RETRY_AFTER_HEADER = _Header(
    "Retry-After", "integer", "Seconds to wait. Omitted if the request can never be admitted."
)
_REFUSAL_TYPES = [
    "rate_limit_exceeded",
    "quota_exceeded",
    "concurrency_exceeded",
    "banned",
    "limiter_unavailable",
]
_REFUSAL_MODEL_NAME = "RateLimitRefusal"
_REFUSAL_MODEL: JsonObject = {
    "title": _REFUSAL_MODEL_NAME,
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message", "retryAfter"],
            "properties": {
                "type": {"type": "string", "enum": _REFUSAL_TYPES},
                "message": {"type": "string"},
                "retryAfter": {
                    "anyOf": [{"type": "integer"}, {"type": "null"}],
                    "description": "Seconds to wait, or null if the request can never be admitted.",
                },
                "documentation": {"type": "string"},
            },
        }
    },
}


def document_app(app: object) -> None:
    """Add every limiter's rules to the schema of `app` and of each FastAPI app mounted in it."""
    if not _install_generators(app):
        raise ConfigError(
            f"document() found no FastAPI app in this {type(app).__name__}, so there is no "
            "OpenAPI schema; pass the app that the server runs"
        )
    *_, innermost_app = iterate_wrapped_apps(app)
    if isinstance(innermost_app, Starlette):
        build_stack = innermost_app.build_middleware_stack

        def install_and_build_stack() -> ASGIApp:
            # At startup every app is mounted, and any custom `openapi` has been assigned.
            _install_generators(app)
            return build_stack()

        vars(innermost_app)["build_middleware_stack"] = install_and_build_stack


def _install_generators(root_app: object) -> bool:
    """Wrap `openapi` of each FastAPI app in `root_app` once, and return whether one exists."""
    apps = [root_app, *(route.app for route in iterate_routes(root_app) if route.is_mount)]
    fastapi_apps = [
        cast(_FastAPIApp, layer)
        for app in apps
        for layer in iterate_wrapped_apps(app)
        if hasattr(layer, "openapi_schema")
    ]
    for app in fastapi_apps:
        if not (isinstance(app.openapi, _SchemaGenerator) and app.openapi.root_app is root_app):
            app.openapi = _SchemaGenerator(root_app, app)
    return bool(fastapi_apps)


class _SchemaGenerator:
    """Replaces `app.openapi`, where `app` is `root_app` or an app inside it."""

    def __init__(self, root_app: object, app: _FastAPIApp) -> None:
        self.root_app = root_app
        self._app = app
        self._generate_schema = app.openapi
        self._final_schema: JsonObject | None = None

    def __call__(self) -> JsonObject:
        # Edit in place, because apps store their own edits in the schema that FastAPI caches.
        schema = self._generate_schema()
        if schema is not self._final_schema:
            for entry in RouteInventory(self.root_app).entries:
                if enforcers := [attached.enforcer for attached in entry.enforced_rules]:
                    for operation in self._find_operations(schema, entry):
                        _document_operation(operation, schema, enforcers)
            # Middleware can still be added until the app starts.
            self._final_schema = schema if self._app.middleware_stack else None
        return schema

    def _find_operations(self, schema: JsonObject, entry: RouteEntry) -> list[JsonObject]:
        route = entry.route
        if route is None or not getattr(route.route, "include_in_schema", False):
            return []
        parent_app = route.mounts[-1].app if route.mounts else self.root_app
        if self._app not in iterate_wrapped_apps(parent_app):
            return []
        path_without_convertors = re.sub(r":\w+\}", "}", getattr(route.route, "path", ""))
        path_item = schema.get("paths", {}).get(path_without_convertors, {})
        return [
            operation
            for method, operation in path_item.items()
            if normalize_method({"method": method.upper()}) == entry.method
        ]


def _document_operation(
    operation: JsonObject, schema: JsonObject, enforcers: list[Enforcer]
) -> None:
    responses = operation.setdefault("responses", {})
    descriptions_by_status = {"429": "Too Many Requests"}
    if any(enforcer.engine.get_outage_policy() == "refuse" for enforcer in enforcers):
        descriptions_by_status["503"] = "The rate limiter's store is unavailable"
    has_custom_body = any(enforcer.responder.on_refusal for enforcer in enforcers)
    for status, description in descriptions_by_status.items():
        refusal = responses.setdefault(status, {"description": description})
        if "$ref" not in refusal:
            _add_headers(refusal, _RETRY_AFTER_HEADER)
            if "content" not in refusal and not has_custom_body:
                refusal["content"] = {"application/json": {"schema": _register_model(schema)}}
    for response in responses.values():
        if "$ref" not in response:
            _add_headers(response, *_LIMIT_HEADERS)


def _add_headers(response: JsonObject, *headers: _Header) -> None:
    """Add the `headers` that `response` does not document yet."""
    documented_headers = response.setdefault("headers", {})
    existing_names = {name.lower() for name in documented_headers}
    for name, json_type, description in headers:
        if name.lower() not in existing_names:
            documented_headers[name] = {"description": description, "schema": {"type": json_type}}


def _register_model(schema: JsonObject) -> JsonObject:
    """Add the refusal model to `schema` and return a reference, or a copy if its name is in use."""
    models = schema.setdefault("components", {}).setdefault("schemas", {})
    if models.setdefault(_REFUSAL_MODEL_NAME, deepcopy(_REFUSAL_MODEL)) == _REFUSAL_MODEL:
        return {"$ref": f"#/components/schemas/{_REFUSAL_MODEL_NAME}"}
    return deepcopy(_REFUSAL_MODEL)
