"""Apps that cover every kind of default rule name, and the requests that the scenario sends.

The qualified names and the bodies of the rule functions in this module determine stored names,
so editing one requires recording the fixtures again (see `scenario.py`).
"""

from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, WebSocket
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.endpoints import HTTPEndpoint, WebSocketEndpoint
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.responses import Response
from starlette.routing import Host, Mount, Route, Router, WebSocketRoute

from ratelimit_asgi import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Limiter,
    Quota,
    RateLimitMiddleware,
    Rule,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
    keys,
)

# The CLI calls an app factory without arguments.
CLI_LIMITER = Limiter("memory://")

LIMITS = {
    "rolling": "9/minute",
    "rolling-large": "1000/10 minutes",
    "rolling-multiple": "9 per 90 seconds; 50/hour; 500/day",
    "sliding-log": SlidingLog("9/minute"),
    "fixed-window": FixedWindow("9/minute"),
    "sliding-window": SlidingWindow("9/minute"),
    "token-bucket": TokenBucket("9/hour"),
    "token-bucket-burst": TokenBucket("7/minute", burst=30),
    "leaky-bucket": LeakyBucket("9/hour"),
    "leaky-bucket-queue": LeakyBucket("7/minute", queue=20),
    "quota-day": Quota("9/day"),
    "quota-week": Quota("9/week"),
    "quota-month": Quota("9/month"),
    "quota-zone": Quota("9/day", tz="Europe/Amsterdam"),
}
CONCURRENCY_LIMITS = {
    "concurrency": Concurrency(3),
    "concurrency-queue": Concurrency(3, queue=10, max_wait=5, lease="30 seconds"),
}

REQUESTS = {}
"""Maps each app factory to its requests, written as "METHOD URL"."""


def register_app(*requests):
    def register(factory):
        REQUESTS[factory] = requests
        return factory

    return register


async def respond(request: Request):
    return Response()


async def accept_websocket(websocket: WebSocket):
    await websocket.accept()
    await websocket.close()


def create_middleware(limiter, *rules):
    return Middleware(RateLimitMiddleware, limiter=limiter, rules=rules)


def add_limited_route(app, path, decorator):
    @app.get(path)
    @decorator
    async def endpoint(request: Request):
        return Response()


def get_tenant(request: Request):
    return "tenant"


async def get_plan_limit(request: Request):
    return "9/minute; 50/hour"


def get_cost(request: Request):
    return 2


def get_labeled_key(label, request):
    return label


def create_key_function(label):
    return lambda request: label


def create_delegating_key_function(key_function):
    return lambda request: key_function(request)


def create_status_predicate(counted_status):
    return lambda status: status == counted_status


class KeyReader:
    def __init__(self, label):
        self.label = label

    def __call__(self, request):
        return self.label

    def get_key(self, request):
        return self.label


class FixedUserBackend(AuthenticationBackend):
    async def authenticate(self, connection):
        return AuthCredentials(), SimpleUser("alice")


FUNCTION_OPTIONS = {
    "function": {"key": get_tenant},
    "lambda": {"key": lambda request: "lambda"},
    "closure": {"key": create_key_function("closure")},
    "partial": {"key": partial(get_labeled_key, "partial")},
    "instance": {"key": KeyReader("instance")},
    "method": {"key": KeyReader("method").get_key},
    "ip": {"key": keys.ip},
    "user": {"key": keys.user},
    "user-or-ip": {"key": keys.user_or_ip},
    "everyone": {"key": keys.everyone},
    "header": {"key": keys.header("X-API-Key")},
    "missing-header": {"key": keys.header("X-Tenant")},
    "when": {"when": get_tenant},
    "cost": {"cost": get_cost},
    "count-if": {"count_if": create_status_predicate(200)},
    "plan": {"limit": get_plan_limit},
    "plan-lambda": {"limit": lambda request: Quota("9/day")},
    "all": {"limit": get_plan_limit, "key": keys.ip, "when": get_tenant, "cost": get_cost},
}
DEPENDS_OPTIONS = {
    "depends-key": {"key": Depends(get_tenant)},
    "depends-limit": {"limit": Depends(get_plan_limit)},
    "depends-cost": {"cost": Depends(get_cost)},
    "depends-mixed": {"limit": Depends(get_plan_limit), "key": keys.ip, "when": get_tenant},
}

# The rules of each group have the same default name, so all but one get a number.
COLLIDING_OPTIONS = {
    "equal": [{}, {}],
    "cost": [{"cost": 2}, {"cost": 10}, {"cost": get_cost}, {"cost": 1}, {}],
    "shadow": [{"shadow": True}, {"cost": 2}, {}],
    "ban": [{}, {"ban": "1 hour"}, {"ban": "15 minutes"}, {"ban": "1 day"}],
    "count-if": [{}, *({"count_if": create_status_predicate(status)} for status in (401, 200))],
    "closure": [{"key": create_key_function(label)} for label in "bca"],
    "lambda": [{"key": lambda request: "b"}, {"key": lambda request: "a"}],
    "partial": [{"key": partial(get_labeled_key, label)} for label in "ba"],
    "instance": [{"key": KeyReader(label)} for label in "ba"],
    "method": [{"key": KeyReader(label).get_key} for label in "ba"],
    "built-in": [{"key": keys.user, "cost": 2}, {"key": keys.user_or_ip}, {"key": keys.ip}],
    "header": [{"key": keys.header("X-API-Key"), "cost": cost} for cost in (3, 2)],
    "delegating": [
        {"key": create_delegating_key_function(key_function)}
        for key_function in (keys.ip, keys.header("X-API-Key"), keys.everyone)
    ],
    "plan": [{"limit": get_plan_limit, "cost": cost} for cost in (3, 2)],
    "quota": [{"limit": Quota(rate)} for rate in ("9/day", "10/day")],
    "algorithm": [
        {"limit": ["30/minute", limit]}
        for limit in (TokenBucket("9/hour"), "9/hour", SlidingLog("9/hour"), FixedWindow("9/hour"))
    ],
    "named": [{"name": "explicit"}, {"cost": 2}, {"cost": 3}],
}


def create_rule(options, **more_options):
    return Rule(**{"limit": "30/minute"} | options | more_options)


@register_app("GET /a", "POST /b", "WEBSOCKET /socket")
def build_middleware_limit(limiter=CLI_LIMITER):
    routes = [
        Route("/a", respond),
        Route("/b", respond, methods=["POST"]),
        WebSocketRoute("/socket", accept_websocket),
    ]
    return RateLimitMiddleware(Starlette(routes=routes), "9/minute; 50/hour", limiter=limiter)


@register_app("GET /users/1", "HEAD /users/2", "POST /api/login", "WEBSOCKET /socket")
def build_middleware_rules(limiter=CLI_LIMITER):
    middleware = create_middleware(
        limiter,
        Rule("9/minute", path="/users/{id}"),
        Rule("9/minute", path="/api/*"),
        Rule("9/minute", methods=["post", "DELETE"]),
        Rule("9/minute", methods="HEAD"),
        Rule("9/minute", methods="WEBSOCKET"),
        Rule("9/minute", path="/api/login", methods=["PUT", "POST"]),
        Rule("9/minute; 50/hour", path="/api/login", name="login"),
    )
    routes = [
        Route("/users/{id}", respond),
        Route("/api/login", respond, methods=["POST"]),
        WebSocketRoute("/socket", accept_websocket),
    ]
    return Starlette(routes=routes, middleware=[middleware])


@register_app(
    "GET /v1/a",
    "GET /tenants/7/v2/a",
    "GET /wrapped/a",
    "GET http://shop.example.com/a",
    "GET /single/1",
    "POST /single/1",
)
def build_middleware_scopes(limiter=CLI_LIMITER):
    middleware = [create_middleware(limiter, Rule("9/minute"), Rule("9/hour", path="/a"))]
    route_middleware = [create_middleware(limiter, Rule("9/minute"))]

    def build_inner_app():
        return Starlette(routes=[Route("/a", respond)], middleware=middleware)

    routes = [
        Host("{shop}.example.com", build_inner_app()),
        Mount("/v1", build_inner_app()),
        Mount("/tenants/{tenant}", routes=[Mount("/v2", build_inner_app())]),
        Mount("/wrapped", routes=[Route("/a", respond)], middleware=middleware),
        Route("/single/{id}", respond, middleware=route_middleware),
        Route("/single/{id}", respond, methods=["PUT", "POST"], middleware=route_middleware),
    ]
    return Starlette(routes=routes, middleware=route_middleware)


@register_app("GET /a")
def build_two_middlewares(limiter=CLI_LIMITER):
    middleware = [create_middleware(limiter, Rule("9/minute")) for _ in range(2)]
    return Starlette(routes=[Route("/a", respond)], middleware=middleware)


@register_app("GET /a", "GET /v1/a")
def build_three_middlewares(limiter=CLI_LIMITER):
    # The costs identify the middlewares, which are numbered from the outermost.
    middleware = [
        create_middleware(limiter, *(Rule("30/minute", cost=cost) for cost in costs))
        for costs in ([3], [4, 1], [2])
    ]
    inner_app = Starlette(routes=[Route("/a", respond)], middleware=middleware)
    return Starlette(routes=[Route("/a", respond), Mount("/v1", inner_app)], middleware=middleware)


@register_app(
    "GET /items/1",
    "POST /items/1",
    "GET /api/v1/users/1",
    "GET /api/v2/users/1",
    "GET /mounted/7/files/a/b",
    "GET http://shop.example.com/files/a",
    "WEBSOCKET /socket",
    "GET /stacked",
    "GET /indirect",
)
def build_decorators(limiter=CLI_LIMITER):
    app, inner_app, router = FastAPI(openapi_url=None), FastAPI(openapi_url=None), APIRouter()
    add_limited_route(router, "/users/{id}", limiter.limit("9/minute"))
    add_limited_route(inner_app, "/files/{name:path}", limiter.limit("9/minute"))
    app.include_router(router, prefix="/api/v1")
    app.include_router(router, prefix="/api/v2")
    app.mount("/mounted/{tenant}", inner_app)
    app.host("{shop}.example.com", inner_app)

    @app.api_route("/items/{id}", methods=["GET", "POST"])
    @limiter.limit(Rule("9/minute; 50/hour"), Rule("9/minute", methods="POST", cost=2))
    def get_item():
        pass

    @app.websocket("/socket")
    @limiter.limit("9/minute")
    async def open_socket(websocket: WebSocket):
        await accept_websocket(websocket)

    @app.get("/stacked")
    @limiter.limit("9/minute", cost=3)
    @limiter.limit("9/minute")
    @limiter.limit("9/minute", cost=2)
    async def get_stacked():
        pass

    @limiter.limit("9/minute")
    async def load_report(request: Request):
        pass

    @app.get("/indirect")
    @limiter.limit("9/minute", cost=2)
    async def get_report(request: Request):
        await load_report(request=request)

    return app


@register_app("GET /class", "POST /class", "WEBSOCKET /socket", "HEAD /v1/function")
def build_class_endpoints(limiter=CLI_LIMITER):
    class Resource(HTTPEndpoint):
        @limiter.limit("9/minute")
        async def get(self, request):
            return Response()

        @limiter.limit("9/minute")
        @limiter.limit("9/minute", cost=2)
        async def post(self, request):
            return Response()

    class Socket(WebSocketEndpoint):
        @limiter.limit("9/minute")
        async def on_connect(self, websocket):
            await websocket.accept()

    @limiter.limit("9/minute")
    async def endpoint(request):
        return Response()

    routes = [
        Route("/class", Resource),
        WebSocketRoute("/socket", Socket),
        Mount("/v1", Router([Route("/function", endpoint)])),
    ]
    return Starlette(routes=routes)


@register_app(
    "GET /a",
    "GET /api/users/1",
    "POST /api/users/1",
    "GET /mounted/a",
    "WEBSOCKET /socket",
    "GET /combined",
)
def build_dependencies(limiter=CLI_LIMITER):
    def create_dependencies(cost):
        return [limiter.depends("30/minute", cost=cost)]

    app = FastAPI(openapi_url=None, dependencies=create_dependencies(3))
    app.add_api_route("/a", respond)
    app.add_api_websocket_route("/socket", accept_websocket, dependencies=create_dependencies(2))
    router = APIRouter(prefix="/users", dependencies=create_dependencies(1))
    router.add_api_route("/{id}", respond, methods=["GET", "POST"])
    app.include_router(router, prefix="/api", dependencies=create_dependencies(2))
    inner_app = FastAPI(openapi_url=None, dependencies=create_dependencies(1))
    inner_app.add_api_route("/a", respond)
    app.mount("/mounted", inner_app)
    [nested_dependency] = create_dependencies(4)

    async def get_account(charge=nested_dependency):
        pass

    @app.get("/combined", dependencies=[*create_dependencies(5), Depends(get_account)])
    @limiter.limit("30/minute", cost=2)
    async def get_combined():
        pass

    return app


@register_app(
    *(f"GET /middleware/{label}" for label in FUNCTION_OPTIONS),
    *(f"GET /dependency/{label}" for label in FUNCTION_OPTIONS | DEPENDS_OPTIONS),
    *(f"GET /decorator/{label}" for label in DEPENDS_OPTIONS),
)
def build_function_digests(limiter=CLI_LIMITER):
    rules = [
        create_rule(options, path=f"/middleware/{label}")
        for label, options in FUNCTION_OPTIONS.items()
    ]
    authentication = Middleware(AuthenticationMiddleware, backend=FixedUserBackend())
    app = FastAPI(openapi_url=None, middleware=[authentication, create_middleware(limiter, *rules)])
    app.add_api_route("/middleware/{label}", respond)
    for label, options in (FUNCTION_OPTIONS | DEPENDS_OPTIONS).items():
        dependencies = [limiter.depends(create_rule(options))]
        app.add_api_route(f"/dependency/{label}", respond, dependencies=dependencies)
    for label, options in DEPENDS_OPTIONS.items():
        add_limited_route(app, f"/decorator/{label}", limiter.limit(create_rule(options)))
    return app


@register_app(*(f"GET /{label}" for label in COLLIDING_OPTIONS))
def build_middleware_numbering(limiter=CLI_LIMITER):
    rules = [
        create_rule(options, path=f"/{label}")
        for label, group in COLLIDING_OPTIONS.items()
        for options in group
    ]
    routes = [Route(f"/{label}", respond) for label in COLLIDING_OPTIONS]
    return Starlette(routes=routes, middleware=[create_middleware(limiter, *rules)])


@register_app(
    *(
        f"GET /{label}/{index}"
        for label, group in COLLIDING_OPTIONS.items()
        for index in range(len(group))
    )
)
def build_route_numbering(limiter=CLI_LIMITER):
    # `path` is no part of a route rule's name, so each request reveals the number of one rule.
    routes = []
    for label, group in COLLIDING_OPTIONS.items():
        rules = [
            create_rule(options, path=f"/{label}/{index}") for index, options in enumerate(group)
        ]

        @limiter.limit(rules)
        async def endpoint(request):
            return Response()

        routes.append(Route(f"/{label}/{{index}}", endpoint))
    return Starlette(routes=routes)


@register_app(*["GET /middleware", "GET /decorator", "GET /dependency", "GET /named"] * 2)
def build_bans(limiter=CLI_LIMITER):
    rule = Rule("1/minute", path="/middleware", key=keys.ip, ban="15 minutes")
    app = FastAPI(openapi_url=None, middleware=[create_middleware(limiter, rule)])
    app.add_api_route("/middleware", respond)
    # The ban takes the smallest of the rule's names, which is neither the first nor the last.
    add_limited_route(app, "/decorator", limiter.limit("5/hour; 1/minute; 9/day", ban="1 hour"))
    plan_dependency = limiter.depends(lambda request: "1/minute", ban="1 day")
    app.add_api_route("/dependency", respond, dependencies=[plan_dependency])
    add_limited_route(app, "/named", limiter.limit("1/minute", name="login", ban="15 minutes"))
    return app


@register_app(*(f"GET /{label}" for label in LIMITS | CONCURRENCY_LIMITS))
def build_algorithm_labels(limiter=CLI_LIMITER):
    limits = LIMITS | CONCURRENCY_LIMITS
    # Shadow rules are named and stored like any other, and a leaky bucket then delays nothing.
    rules = [
        Rule(limit, path=f"/{label}", shadow=isinstance(limit, LeakyBucket))
        for label, limit in limits.items()
    ]
    routes = [Route(f"/{label}", respond) for label in limits]
    return Starlette(routes=routes, middleware=[create_middleware(limiter, *rules)])
