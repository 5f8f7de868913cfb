"""Compares the inventory with the rules that real requests match."""

import random
from itertools import product

import pytest
from fastapi import APIRouter, FastAPI
from starlette.applications import Starlette
from starlette.convertors import CONVERTOR_TYPES, StringConvertor
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.testclient import TestClient

from ratelimit_asgi import Limiter, RateLimitMiddleware, Rule
from ratelimit_asgi.inspection.inventory import RouteInventory


def get_coverage(routes, pattern, exempt=()):
    """Return `True`, `False` or `None` if `pattern` matches all, some or none of the last route."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(RateLimitMiddleware, rules=[Rule("1/hour", path=pattern)], exempt=exempt)
    for route in routes:
        app.get(route)(lambda: None)
    return next(iter(RouteInventory(app).entries[-1].coverage.values()), None)


@pytest.mark.parametrize(
    ("routes", "pattern", "expected"),
    [
        (["/users/{id}"], "/users/{name}", True),
        (["/users/{id:int}"], "/users/{name}", True),
        (["/users/{id:uuid}"], "/users/{name:uuid}", True),
        (["/users/{id}"], "/users/{id:int}", False),
        (["/users/{id}"], "/users/me", False),
        (["/users/me", "/users/{id}"], "/users/me", None),
        (["/users/{id:int}"], "/users/me", None),
        (["/users/{id}/posts"], "/users/{id}", None),
        (["/users/{id}/posts"], "/users/me/*", False),
        (["/users/{id}/posts"], "/{any}/7/posts", False),
        (["/users"], "/users/*", True),
        (["/users/{id}"], "/{any}/me/*", False),
        (["/users-old"], "/users/*", None),
        (["/users/"], "/users", None),
        (["/"], "/*", True),
        (["/files/{rest:path}"], "/files/*", True),
        (["/files/{rest:path}"], "/files/{name}", False),
        (["/files/{rest:path}"], "/files/a/b/c", False),
        (["/files/{rest:path}"], "/{any}/a/b/*", False),
        (["/files/{name}.json"], "/files/{any}", True),
        (["/files/{name}.json"], "/files/a.json", False),
        (["/files/{name}.json"], "/files/a.xml", None),
    ],
)
def test_pattern_covers_all_some_or_no_requests_of_template(routes, pattern, expected):
    assert get_coverage(routes, pattern) is expected


def test_exempt_path_leaves_template_partly_covered():
    assert get_coverage(["/users/{id}"], "/*", exempt="/users/me") is False


def test_custom_convertor_matches_compatible_patterns(monkeypatch):
    class Colour(StringConvertor):
        regex = "red|blue"

    monkeypatch.setitem(CONVERTOR_TYPES, "colour", Colour())
    route = ["/paint/{name:colour}/tins"]
    assert get_coverage(route, "/paint/{other:colour}/tins") is True
    assert get_coverage(route, "/paint/{other:colour}/*") is True
    assert get_coverage(route, "/paint/{any}/tins") is True
    assert get_coverage(route, "/paint/red/tins") is False
    assert get_coverage(route, "/paint/green/tins") is None


@pytest.mark.parametrize("seed", range(8))
def test_inventory_agrees_with_requests_to_random_app(seed):
    choice = random.Random(seed).choice
    limiter, charged_names, observations = Limiter("memory://"), [], []
    limiter.observe(lambda event: charged_names.extend(part.name for part in event.decision.parts))

    def generate_template():
        return "".join(f"/{choice(['a', 'b', f'{{p{index}}}'])}" for index in range(choice([1, 2])))

    def generate_rule():
        path = choice([None, generate_template(), f"{generate_template()}/*"])
        return Rule("999/hour", path=path, methods=choice([None, "GET", "POST"]))

    def add_routes(router):
        for method, path in {(choice(["GET", "POST"]), generate_template()): 0 for _ in range(3)}:
            endpoint = limiter.limit(generate_rule())(lambda: None)
            router.add_api_route(path, endpoint, methods=[method])

    def generate_app():
        app, router = FastAPI(openapi_url=None, redirect_slashes=False), APIRouter()
        add_routes(router)
        app.include_router(router, prefix="/in", dependencies=[limiter.depends(generate_rule())])
        for _ in range(2):
            options = {
                "rules": [generate_rule(), generate_rule()],
                "exempt": generate_template(),
                "limiter": limiter,
            }
            app.add_middleware(RateLimitMiddleware, **options)
        return app

    app, inner = generate_app(), generate_app()
    add_routes(inner)
    app.mount("/b", inner)
    app.get("/a/{p1}")(lambda: None)
    entries = RouteInventory(app).entries

    segments = ["a", "b", "c"]
    suffixes = [
        *(f"/{segment}" for segment in segments),
        *(f"/{first}/{second}" for first, second in product(segments, segments)),
    ]
    with TestClient(app) as client:
        for method, prefix, suffix in product(
            ["GET", "POST"], ["", "/in", "/b", "/b/in"], suffixes
        ):
            charged_names.clear()
            if client.request(method, prefix + suffix).status_code == 200:
                scope = {"path": prefix + suffix}
                entry = next(
                    entry
                    for entry in entries
                    if entry.method == method and entry.route.matches(scope, None)
                )
                observations.append((entry, set(charged_names)))

    assert len(observations) > 5
    for entry, names in observations:
        required_names = {
            attached.bound.names[0] for attached, covers_all in entry.coverage.items() if covers_all
        }
        assert required_names <= names <= {attached.bound.names[0] for attached in entry.coverage}


def test_inventory_names_match_requests_through_nested_middleware():
    limiter, charged_names = Limiter("memory://"), []
    limiter.observe(lambda event: charged_names.append(event.decision.name))
    limited = {"middleware": [Middleware(RateLimitMiddleware, "9/hour", limiter=limiter)] * 2}
    route = Route("/page", lambda request: Response(), **limited)
    inner = Starlette(routes=[Mount("/{shop}", routes=[route], **limited)], **limited)
    app = Starlette(routes=[Mount("/v1", inner)], **limited)
    [entry] = RouteInventory(app).entries
    TestClient(app).get("/v1/a/page")
    assert len(set(charged_names)) == 8
    assert [attached.bound.names[0] for attached in entry.coverage] == charged_names
