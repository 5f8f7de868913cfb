"""When a middleware with an invalid option raises its `ConfigError`."""

import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.testclient import TestClient

from ratelimit_asgi import ConfigError, RateLimitMiddleware
from tests.support.apps import wrap_in_closure
from tests.support.asgi import Exchange, minimal_app, open_websocket, send_request

INVALID_LIMIT = "5/minuet"

on_frameworks = pytest.mark.parametrize("framework", [FastAPI, Starlette])


def build_invalid_app(framework, inner_middleware=None):
    app = framework()
    if inner_middleware:
        app.add_middleware(inner_middleware)
    app.add_middleware(RateLimitMiddleware, limit=INVALID_LIMIT)
    return app


@pytest.mark.parametrize(
    "app",
    [minimal_app, FastAPI(), wrap_in_closure(minimal_app)],
    ids=["function", "fastapi", "closure"],
)
def test_direct_construction_raises(app):
    with pytest.raises(ConfigError, match=INVALID_LIMIT):
        RateLimitMiddleware(app, INVALID_LIMIT)


@pytest.mark.parametrize(
    "app",
    [minimal_app, FastAPI(), GZipMiddleware(Starlette())],
    ids=["function", "fastapi", "wrapped"],
)
async def test_direct_construction_in_running_loop_raises(app):
    with pytest.raises(ConfigError, match=INVALID_LIMIT):
        RateLimitMiddleware(app, INVALID_LIMIT)


@on_frameworks
@pytest.mark.parametrize("inner_middleware", [None, GZipMiddleware, wrap_in_closure])
async def test_construction_by_starlette_fails_lifespan(framework, inner_middleware):
    lifespan = Exchange({"type": "lifespan"}, [{"type": "lifespan.startup"}])
    with pytest.raises(ConfigError, match=INVALID_LIMIT) as exc_info:
        await lifespan.run(build_invalid_app(framework, inner_middleware))
    expected_message = f"ConfigError in RateLimitMiddleware: {exc_info.value}"
    assert lifespan.messages == [{"type": "lifespan.startup.failed", "message": expected_message}]


@on_frameworks
def test_construction_by_starlette_raises_in_test_client(framework):
    app = build_invalid_app(framework)
    with pytest.raises(ConfigError, match=INVALID_LIMIT), TestClient(app):
        pass
    with pytest.raises(ConfigError, match=INVALID_LIMIT):
        TestClient(app).get("/")


@on_frameworks
async def test_mounted_app_raises_at_each_request(framework):
    app = Starlette()
    app.mount("/invalid", build_invalid_app(framework))
    app.mount("/valid", minimal_app)
    for connect in send_request, send_request, open_websocket:
        with pytest.raises(ConfigError, match=INVALID_LIMIT):
            await connect(app, "/invalid/")
    assert (await send_request(app, "/valid/")).status == 200
