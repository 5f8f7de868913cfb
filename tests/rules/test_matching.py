"""Which requests a rule matches, and which of them share a counter."""

import pytest
from fastapi import APIRouter, FastAPI, Request, WebSocket
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Host, Mount, Route, Router
from starlette.staticfiles import StaticFiles

from ratelimit_asgi import RateLimitMiddleware, Rule
from tests.support.apps import wrap_in_closure
from tests.support.asgi import get_statuses, minimal_app, open_websocket, send_request
from tests.support.integrations import define_rule
from tests.support.markers import on_integrations


async def endpoint(request: Request):
    return PlainTextResponse("ok")


@pytest.mark.parametrize(
    "path", ["/plain", "/v1/plain", "/out/in/plain", "/sub/page", "/static/file.txt"]
)
async def test_middleware_limits_routers_and_mounts(limiter, path, tmp_path):
    (tmp_path / "file.txt").write_text("text")
    app, inner_router, outer_router = FastAPI(), APIRouter(), APIRouter(prefix="/out")
    inner_router.get("/plain")(endpoint)
    outer_router.include_router(inner_router, prefix="/in")
    for router, prefix in (inner_router, ""), (inner_router, "/v1"), (outer_router, ""):
        app.include_router(router, prefix=prefix)
    app.mount("/sub", Starlette(routes=[Route("/page", endpoint)]))
    app.mount("/static", StaticFiles(directory=tmp_path))
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="1/minute")
    assert await get_statuses(app, path, path) == [200, 429]


@pytest.mark.parametrize("set_by", ["server", "app"])
@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
@pytest.mark.parametrize("path_prefix", ["/api", ""])
@pytest.mark.parametrize("position", ["inside", "around"])
async def test_paths_are_matched_relative_to_root_path(limiter, set_by, path_prefix, position):
    app = FastAPI(root_path="" if set_by == "server" else "/api")
    app.get("/{name}")(endpoint)
    rules = [Rule("1/minute", path="/login"), Rule("1/minute", path="/health")]
    options = {"limiter": limiter, "rules": rules, "exempt": ["/health"]}
    if position == "inside":
        app.add_middleware(RateLimitMiddleware, **options)
    else:
        app = RateLimitMiddleware(GZipMiddleware(app), **options)
    paths = [path_prefix + path for path in ("/login", "/login", "/health", "/health")]
    root_path = "/api" if set_by == "server" else ""
    assert await get_statuses(app, *paths, root_path=root_path) == [200, 429, 200, 200]


async def test_paths_of_one_template_share_counter(integration, limiter):
    app = integration.build_app_with_routes(limiter, {"/users/{id}": [define_rule("2/minute")]})
    assert await get_statuses(app, "/users/1", "/users/2?x=1", "/users/3") == [200, 200, 429]


async def test_methods_of_one_path_count_separately(integration, limiter):
    limits = {
        "/form": [define_rule("10/minute")],
        "POST /form": [define_rule("1/minute")],
    }
    app = integration.build_app_with_routes(limiter, limits)
    assert await get_statuses(app, "/form", "POST /form", "POST /form") == [200, 200, 429]
    assert (await send_request(app, "/form")).remaining == 8


async def test_endpoints_from_one_factory_count_separately(integration, limiter):
    app = integration.build_app_with_routes(
        limiter, {path: [define_rule("5/minute")] for path in ("/a", "/b")}
    )
    assert await get_statuses(app, *["/a"] * 6, *["/b"] * 6) == ([200] * 5 + [429]) * 2


@pytest.mark.parametrize("parent", [FastAPI, Starlette])
@pytest.mark.parametrize(
    "wrap", [lambda app: app, GZipMiddleware, wrap_in_closure], ids=lambda wrapper: wrapper.__name__
)
async def test_mounted_apps_with_equal_routes_count_separately(integration, limiter, parent, wrap):
    app = parent()
    for version in "/v1", "/v2":
        app.mount(
            version,
            wrap(integration.build_app_with_routes(limiter, {"/items": [define_rule("1/minute")]})),
        )
    assert await get_statuses(app, "/v1/items", "/v2/items", "/v1/items") == [200, 200, 429]


async def test_head_shares_counter_with_get(integration, limiter):
    app = integration.build_app_with_routes(limiter, {"/": [define_rule("2/minute")]})
    responses = [await send_request(app, "/", method) for method in ("HEAD", "GET", "HEAD")]
    actual = [(response.status, response.remaining) for response in responses]
    assert actual == [(200, 1), (200, 0), (429, 0)]


@pytest.mark.parametrize("wrap", [lambda app: app, wrap_in_closure], ids=["direct", "closure"])
async def test_mount_parameter_values_share_counter(integration, limiter, wrap):
    app = FastAPI()
    app.mount(
        "/t/{id}",
        wrap(
            integration.build_app_with_routes(limiter, {"/items/{id}": [define_rule("1/minute")]})
        ),
    )
    assert await get_statuses(app, "/t/a/items/1", "/t/b/items/2") == [200, 429]
    assert "/t/{id}" in (await send_request(app, "/t/c/items/3")).headers["ratelimit-policy"]


@on_integrations("decorator", "starlette", "dependency")
@pytest.mark.parametrize("root_prefix", ["", "/api"])
async def test_app_mounted_twice_counts_per_mount(integration, limiter, root_prefix):
    app, mounted_app = FastAPI(), integration.build_app(limiter, "1/minute")
    app.mount("/a", mounted_app)
    app.mount("/b", mounted_app)
    paths = [root_prefix + path for path in ("/b/", "/a/", "/b/", "/a/")]
    assert await get_statuses(app, *paths, root_path=root_prefix) == [200, 200, 429, 429]


@pytest.mark.parametrize("wrap", [lambda app: app, wrap_in_closure], ids=["direct", "closure"])
async def test_host_patterns_count_separately_and_parameter_values_share_counter(
    integration, limiter, wrap
):
    hosts = "www.app.test", "{tenant}.app.test"
    app = Starlette(
        routes=[Host(host, wrap(integration.build_app(limiter, "1/minute"))) for host in hosts]
    )
    request_hosts = "a.app.test", "WWW.app.test:80", "b.app.test", "www.app.test"
    statuses = [(await send_request(app, headers={"host": host})).status for host in request_hosts]
    assert statuses == [200, 200, 429, 429]


@pytest.mark.parametrize("parent", [None, Starlette, FastAPI])
async def test_router_included_twice_counts_per_prefix(limiter, parent):
    router, limit = APIRouter(), limiter.limit("1/minute")

    async def websocket_endpoint(websocket: WebSocket):
        await websocket.accept()

    router.add_api_route("/decorated", limit(endpoint))
    router.add_api_route("/dependent", endpoint, dependencies=[limiter.depends("1/minute")])
    router.add_route("/plain", limit(endpoint))
    router.add_route("/other", limit(endpoint))
    router.mount("/sub", Starlette(routes=[Route("/page", limit(endpoint))]))
    router.add_api_websocket_route("/socket", limit(websocket_endpoint))
    router.add_websocket_route("/plain-socket", limit(websocket_endpoint))
    app = api = FastAPI()
    for prefix in "/v1", "/v2":
        api.include_router(router, prefix=prefix)
    if parent:
        app = parent(routes=[Mount("", api)])
    for expected in 200, 429:
        for prefix in "/v2", "/v1":
            paths = [f"{prefix}/{name}" for name in ("decorated", "dependent", "plain", "other")]
            assert await get_statuses(app, *paths, f"{prefix}/sub/page") == [expected] * 5
            for path in "socket", "plain-socket":
                response = await open_websocket(app, f"{prefix}/{path}")
                assert response.status == (101 if expected == 200 else 429)


@pytest.mark.parametrize("level", ["app", "router", "include"])
async def test_app_or_router_dependency_counts_per_route(limiter, level):
    def get_dependencies(target_level):
        return [limiter.depends("1/minute")] if level == target_level else []

    app, router = (
        FastAPI(dependencies=get_dependencies("app")),
        APIRouter(dependencies=get_dependencies("router")),
    )
    router.get("/a")(endpoint)
    router.get("/b")(endpoint)
    app.include_router(router, dependencies=get_dependencies("include"))
    assert await get_statuses(app, "/a", "/b", "/a", "/b") == [200, 200, 429, 429]


async def test_equal_limits_at_each_level_each_count_once(limiter):
    app = FastAPI(dependencies=[limiter.depends("2/minute")])
    router = APIRouter(dependencies=[limiter.depends("2/minute")])
    router.get("/", dependencies=[limiter.depends("2/minute")])(limiter.limit("2/minute")(endpoint))
    app.include_router(router, dependencies=[limiter.depends("2/minute")])
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="2/minute")
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="2/minute")
    first = await send_request(app)
    assert first.headers["ratelimit"].count(";a=1;") == 7
    assert await get_statuses(app, "/", "/") == [200, 429]


async def test_app_dependency_limits_frontend_files(limiter, tmp_path):
    (tmp_path / "index.html").write_text("text")
    app = FastAPI(dependencies=[limiter.depends("1/minute")])
    app.get("/page")(endpoint)
    app.frontend("/", directory=tmp_path)
    assert await get_statuses(app, "/index.html", "/page", "/index.html") == [200, 200, 429]


async def test_routes_added_after_first_request_are_limited(limiter):
    app, limit = FastAPI(), limiter.depends("1/minute")
    for path in "/a", "/b":
        app.get(path, dependencies=[limit])(endpoint)
        assert await get_statuses(app, path, path) == [200, 429]


@pytest.mark.parametrize("owner", ["route", "mount", "router"])
async def test_middleware_on_route_mount_or_router_counts_per_owner(limiter, owner):
    def build_route(path):
        limit = [Middleware(RateLimitMiddleware, limiter=limiter, limit="1/minute")]
        if owner == "route":
            return Route(f"{path}/", endpoint, middleware=limit)
        if owner == "mount":
            return Mount(path, minimal_app, middleware=limit)
        return Mount(path, Router([Route("/", endpoint)], middleware=limit))

    app = Starlette(routes=[build_route("/a"), build_route("/b")])
    assert await get_statuses(app, "/a/", "/b/", "/a/", "/b/") == [200, 200, 429, 429]


async def test_middleware_on_two_routes_of_one_path_counts_per_route(limiter):
    limit = [Middleware(RateLimitMiddleware, limiter=limiter, limit="1/minute")]
    routes = [
        Route("/", endpoint, methods=[method], middleware=limit) for method in ("GET", "POST")
    ]
    statuses = await get_statuses(Starlette(routes=routes), "/", "POST /", "/", "POST /")
    assert statuses == [200, 200, 429, 429]


@pytest.mark.parametrize(
    ("pattern", "matching_paths", "other_paths"),
    [
        ("/api/*", ["/api", "/api/", "/api/a/b", "/api/a\nb"], ["/apix", "/", "/v/api/a"]),
        ("*", ["/", "/a/b", "*", ""], []),
        ("/", ["/"], ["/a"]),
        (" /login ", ["/login"], ["/login/a", "/Login", "/logi"]),
        ("/users/{id}", ["/users/1", "/users/é"], ["/users", "/users/", "/users/1/a"]),
        ("/users/{id:int}/*", ["/users/1", "/users/1/a"], ["/users/me", "/users/1a"]),
        ("/files/{rest:path}/raw", ["/files/a/b/raw"], ["/files/a/b"]),
        ("/{name}.json", ["/a.json"], ["/axjson"]),
        ("/v1/things:batch", ["/v1/things:batch"], ["/v1/things"]),
        ("/caf%C3%A9 menu", ["/café menu"], ["/cafe"]),
    ],
)
async def test_rule_and_exempt_patterns_match_like_router(
    limiter, pattern, matching_paths, other_paths
):
    limited_app = RateLimitMiddleware(
        minimal_app, limiter=limiter, rules=Rule("0/minute", path=pattern)
    )
    exempt_app = RateLimitMiddleware(minimal_app, "0/minute", limiter=limiter, exempt=pattern)
    for path in matching_paths + other_paths:
        statuses = (
            (await send_request(limited_app, path)).status,
            (await send_request(exempt_app, path)).status,
        )
        assert statuses == ((429, 200) if path in matching_paths else (200, 429)), path


async def test_all_matching_rules_apply_with_one_counter_each(limiter):
    rules = [
        Rule("3/minute", path="/api/*"),
        Rule("1/minute", path="/api/{x}", methods="POST, put"),
    ]
    app = RateLimitMiddleware(minimal_app, "4/minute", limiter=limiter, rules=rules)
    statuses = await get_statuses(
        app, "POST /api/a", "PUT /api/b", "/api/c", "/api/d", "/api/e", "/", "/"
    )
    assert statuses == [200, 429, 200, 200, 429, 200, 429]


async def test_unknown_paths_and_methods_are_counted(limiter):
    app = FastAPI()
    app.get("/")(endpoint)
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="2/minute")
    assert await get_statuses(app, "/missing", "BREW /", "/") == [404, 405, 429]


@on_integrations("decorator", "starlette", "dependency")
async def test_middleware_exemption_does_not_disable_route_limit(integration, limiter):
    app = integration.build_app(limiter, "1/minute")
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="0/minute", exempt="/")
    assert await get_statuses(app, "/", "/") == [200, 429]
