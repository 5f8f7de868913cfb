"""Limiters in users' test suites: test clients, `enabled`, `isolated` and overrides."""

import httpx2
import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient, WebSocketDenialResponse

from ratelimit_asgi import Limiter, RateLimitMiddleware
from ratelimit_asgi.stores import MemoryStore
from ratelimit_asgi.testing import isolated
from tests.support.asgi import get_statuses
from tests.support.integrations import define_rule
from tests.support.markers import on_all_stores


@on_all_stores
async def test_limits_apply_without_lifespan(integration, limiter):
    transport = httpx2.ASGITransport(integration.build_app(limiter, "1/minute"))
    async with httpx2.AsyncClient(transport=transport, base_url="http://app.test") as client:
        assert [(await client.get("/")).status_code for _ in range(2)] == [200, 429]


@on_all_stores
def test_limits_apply_with_new_event_loop_per_request(integration, limiter):
    client = TestClient(integration.build_app(limiter, "2/minute"))
    assert [client.get("/").status_code for _ in range(3)] == [200, 200, 429]


def test_refused_handshake_raises_denial_response(integration, limiter):
    with TestClient(
        integration.build_app_with_routes(limiter, {"WEBSOCKET /": [define_rule("1/minute")]})
    ) as client:
        with client.websocket_connect("/") as socket:
            assert socket.receive_text() == "hello"
        with pytest.raises(WebSocketDenialResponse) as denial, client.websocket_connect("/"):
            pass
    assert (denial.value.status_code, denial.value.headers["retry-after"]) == (429, "60")


async def test_disabled_limiter_calls_neither_store_nor_key_function(integration):
    calls = []

    class RecordingStore(MemoryStore):
        def run(self, *arguments):
            calls.append("store")
            return super().run(*arguments)

    limiter = Limiter(RecordingStore())
    app = integration.build_app(limiter, "1/minute", key=lambda _: calls.append("key"))
    limiter.enabled = False
    assert (await get_statuses(app, *"/" * 5), calls) == ([200] * 5, [])
    limiter.enabled = True
    assert (await get_statuses(app, "/", "/"), calls) == ([200, 429], ["key", "store"] * 2)


@on_all_stores
async def test_isolated_resets_counters_and_clock_then_restores_them(integration, limiter):
    app = integration.build_app(limiter, "1/minute")
    assert await get_statuses(app, "/") == [200]
    for _ in range(2):
        with isolated() as clock:
            assert await get_statuses(app, "/", "/") == [200, 429]
            clock.advance(60)
            assert await get_statuses(app, "/", "/") == [200, 429]
    assert await get_statuses(app, "/") == [429]


def test_isolated_applies_to_middleware_without_limiter():
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limit="1/hour")
    for _ in range(2):
        with isolated() as clock, TestClient(app) as client:
            assert [client.get("/docs").status_code for _ in range(2)] == [200, 429]
            clock.advance(3599)
            assert client.get("/docs").headers["retry-after"] == "1"


def test_middlewares_without_limiter_have_separate_counters():
    for _ in range(2):
        app = FastAPI()
        app.add_middleware(RateLimitMiddleware, limit="1/hour")
        assert TestClient(app).get("/docs").status_code == 200


async def test_dependency_override_disables_limit(limiter):
    app, limit = FastAPI(), limiter.depends("0/minute")
    app.get("/", dependencies=[limit])(lambda: "ok")
    app.dependency_overrides[limit.dependency] = lambda: None
    assert await get_statuses(app, "/") == [200]
