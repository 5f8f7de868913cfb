"""Build equivalent apps with each integration, so that one test covers all of them."""

from functools import partial

from fastapi import FastAPI, Request, WebSocket
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse

from ratelimit_asgi import RateLimitMiddleware, Rule

BASIC_INTEGRATIONS = ["middleware", "decorator", "starlette", "dependency"]
"""`decorator` is the decorator on FastAPI, and `starlette` is the decorator on Starlette."""

ALL_INTEGRATIONS = [
    *BASIC_INTEGRATIONS,
    "decorator+middleware",
    "starlette+middleware",
    "dependency+middleware",
]
"""The suffix `+middleware` adds a middleware that has no rules."""


def define_rule(limit, **options):
    """Return a `Rule` factory, so that the middleware integration can add `path` and `methods`."""
    return partial(Rule, limit, **options)


class Integration:
    """An app builder that attaches rules with the integration `name`."""

    def __init__(self, name):
        self.name = name
        self.kind = name.removesuffix("+middleware")
        self.has_middleware = name.endswith("middleware")
        self.served_paths = []
        """The path of each request that reached an endpoint."""

    def build_app(self, limiter, limit, **rule_options):
        """Return an app with one rule on GET and POST `/`."""
        rule = define_rule(limit, **rule_options)
        return self.build_app_with_routes(limiter, {"GET,POST /": [rule]})

    def build_app_with_routes(self, limiter, routes, respond=None, handle_websocket=None):
        """Return an app with `routes`, which maps "/a", "GET,POST /a" or "WEBSOCKET /a" to rules.

        A rule is a result of `define_rule`, or a `Rule`, which is used unchanged. The optional
        `respond(request)` and `handle_websocket(websocket)` replace the endpoints' behaviour.
        """
        app = Starlette() if self.kind == "starlette" else FastAPI(openapi_url=None)
        middleware_rules = []
        for route, definitions in routes.items():
            methods, _, path = route.rpartition(" ")
            methods = (methods or "GET").split(",")
            if methods == ["WEBSOCKET"]:
                endpoint = self._build_websocket_endpoint(handle_websocket)
            else:
                endpoint = self._build_http_endpoint(respond)
            options = {}
            if self.kind == "middleware":
                middleware_rules += _build_rules(definitions, path=path, methods=methods)
            elif definitions and self.kind == "dependency":
                options["dependencies"] = [limiter.depends(*_build_rules(definitions))]
            elif definitions:
                endpoint = limiter.limit(*_build_rules(definitions))(endpoint)
            _add_route(app, path, methods, endpoint, **options)
        if self.has_middleware:
            app.add_middleware(RateLimitMiddleware, limiter=limiter, rules=middleware_rules)
        return app

    def _build_http_endpoint(self, respond):
        async def endpoint(request: Request):
            self.served_paths.append(request.url.path)
            if respond:
                return await respond(request)
            return PlainTextResponse("ok") if self.kind == "starlette" else "ok"

        return endpoint

    def _build_websocket_endpoint(self, handle_websocket):
        async def endpoint(websocket: WebSocket):
            self.served_paths.append(websocket.url.path)
            await (handle_websocket or _send_greeting)(websocket)

        return endpoint


def _build_rules(definitions, **options):
    return [rule if isinstance(rule, Rule) else rule(**options) for rule in definitions]


def _add_route(app, path, methods, endpoint, **options):
    router, is_fastapi = app.router, isinstance(app, FastAPI)
    if methods == ["WEBSOCKET"]:
        add_route = router.add_api_websocket_route if is_fastapi else router.add_websocket_route
        add_route(path, endpoint, **options)
    else:
        add_route = router.add_api_route if is_fastapi else router.add_route
        add_route(path, endpoint, methods=methods, **options)


async def _send_greeting(websocket):
    await websocket.accept()
    await websocket.send_text("hello")
    await websocket.close()
