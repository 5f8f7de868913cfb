"""Detection of `@limiter.limit` above a route decorator, where the route would bypass it."""

import pytest
from fastapi import APIRouter, FastAPI
from starlette.applications import Starlette
from starlette.routing import Route

from ratelimit_asgi import ConfigError, Rule
from ratelimit_asgi.inspection.inventory import RouteInventory
from tests.support.apps import wrap_function
from tests.support.asgi import get_statuses

ORDER_ERROR = "above the route decorator.*swap"


def return_unchanged(function):
    return function


@pytest.mark.parametrize(
    ("route_type", "extra_decorator"),
    [
        *((route_type, None) for route_type in ("get", "websocket", "router", "starlette")),
        ("get", "wrapper"),
        ("get", "limit"),
    ],
)
def test_limit_above_route_decorator_raises(limiter, route_type, extra_decorator):
    app, router, starlette_app = FastAPI(), APIRouter(), Starlette()

    def add_starlette_route(function):
        starlette_app.add_route("/", function)
        return function

    route_decorator = {
        "get": app.get("/"),
        "websocket": app.websocket("/"),
        "router": router.post("/"),
        "starlette": add_starlette_route,
    }[route_type]
    with pytest.raises(ConfigError, match=ORDER_ERROR):

        @limiter.limit("1/minute")
        @(wrap_function if extra_decorator == "wrapper" else return_unchanged)
        @route_decorator
        @(limiter.limit("9/minute") if extra_decorator == "limit" else return_unchanged)
        async def endpoint(): ...


@pytest.mark.parametrize("decorator", ["limiter.limit('1/minute')", "lambda inner: limit(inner)"])
def test_wrong_order_at_module_level_raises(limiter, decorator):
    namespace = {"app": FastAPI(), "limiter": limiter, "limit": limiter.limit("1/minute")}
    with pytest.raises(ConfigError, match=ORDER_ERROR):
        exec(f"@{decorator}\n@app.get('/')\ndef endpoint(): ...", namespace)


def test_wrong_order_in_app_factory_raises(limiter):
    def create_app():
        app = FastAPI()

        @limiter.limit("1/minute")
        @app.get("/")
        async def endpoint(): ...

    with pytest.raises(ConfigError, match=ORDER_ERROR):
        create_app()


def test_wrong_order_on_router_attribute_raises(limiter):
    class Controller:
        def __init__(self):
            self.router = APIRouter()

            @limiter.limit("1/minute")
            @self.router.get("/")
            async def endpoint(): ...

    with pytest.raises(ConfigError, match=ORDER_ERROR):
        Controller()


async def test_correct_order_in_loop_limits_each_route(limiter):
    app = FastAPI()
    for path in "/a", "/b":

        @app.get(path)
        @limiter.limit("1/minute")
        async def endpoint(): ...

    assert await get_statuses(app, "/a", "/b", "/a", "/b") == [200, 200, 429, 429]


def test_routes_examined_per_decoration_do_not_grow_with_route_count(limiter):
    examined_routes = []

    class RecordingRoute(Route):
        def __getattribute__(self, name):
            examined_routes.append(self)
            return super().__getattribute__(name)

    app, examined_counts = Starlette(), []
    for index in range(400):

        async def endpoint(request): ...

        examined_routes.clear()
        limited_endpoint = limiter.limit("1/minute")(endpoint)
        examined_counts.append(len({id(route) for route in examined_routes}))
        app.routes.append(RecordingRoute(f"/{index}", limited_endpoint))
    assert examined_counts == [0] + [1] * 399


def test_inventory_reports_limit_applied_after_routing(limiter):
    app = FastAPI()

    @app.get("/bypassed")
    async def bypassed_endpoint(): ...

    @app.get("/unlimited")
    async def shared_endpoint(): ...

    rule = Rule("1/minute")
    limiter.limit(rule)(bypassed_endpoint)
    app.get("/limited")(limiter.limit("2/minute")(shared_endpoint))
    inventory = RouteInventory(app)
    bypassed_rules = [inventory.list_bypassed_rules(entry) for entry in inventory.entries[-3:]]
    assert bypassed_rules == [[rule], [], []]
