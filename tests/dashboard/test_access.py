from importlib.resources import files

import pytest
from fastapi import FastAPI, HTTPException
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from ratelimit_asgi import ConfigError, Limiter, Rule
from ratelimit_asgi.dashboard import Dashboard
from tests.support.dashboard import DashboardClient, build_dashboard_app

FILE_NAMES = [file.name for file in (files("ratelimit_asgi") / "dashboard/static").iterdir()]
API_PATHS = ["api/statistics", "api/lookup", "api/reset", "api/unban"]
RESET_BODY = {"key": "ip:192.0.2.1"}


async def deny_access(request):
    return False


@pytest.fixture
async def exhausted_client(memory_limiter):
    """A client that has exhausted its limit, on an app whose dashboard authorizes everyone."""
    client = DashboardClient(build_dashboard_app(memory_limiter, Rule("1/minute")))
    await client.get_statuses()
    return client


@pytest.mark.parametrize(
    "authorize", [deny_access, lambda request: None, lambda request: deny_access(request)]
)
async def test_false_authorize_result_forbids_every_path(memory_limiter, authorize):
    client = DashboardClient(
        build_dashboard_app(memory_limiter, Rule("1/minute"), authorize=authorize)
    )
    await client.get_statuses()
    statuses = {
        (await client.request(method, f"/ops/{path}", json=RESET_BODY)).status_code
        for path in ["", "theme.css", *FILE_NAMES, *API_PATHS, "missing"]
        for method in ["GET", "HEAD", "POST", "OPTIONS", "DELETE"]
    }
    assert statuses == {403}
    assert await client.get_statuses() == [429]


def test_websocket_is_rejected(memory_limiter):
    client = TestClient(build_dashboard_app(memory_limiter))
    with pytest.raises(WebSocketDisconnect), client.websocket_connect("/ops/"):
        pass


async def test_authorize_can_raise_challenge_or_return_redirect(memory_limiter):
    def raise_challenge(request):
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})

    response = await DashboardClient(
        build_dashboard_app(memory_limiter, authorize=raise_challenge)
    ).request("GET", "/ops/")
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Basic")
    app = build_dashboard_app(memory_limiter, authorize=lambda request: RedirectResponse("/login"))
    response = await DashboardClient(app).request("GET", "/ops/api/statistics")
    assert (response.status_code, response.headers["location"]) == (307, "/login")


def test_invalid_authorize_or_limiter_raises():
    with pytest.raises(TypeError, match="authorize"):
        Dashboard(Limiter())
    for invalid in None, True, lambda: True:
        with pytest.raises(ConfigError, match="give a function"):
            Dashboard(Limiter(), authorize=invalid)
    with pytest.raises(ConfigError, match="limiter must be a Limiter, got FastAPI"):
        Dashboard(FastAPI(), authorize=deny_access)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://app"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://app:8001"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Origin": "http://app"}, 200),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}, 200),
    ],
    ids=str,
)
async def test_reset_requires_same_origin_and_json(exhausted_client, headers, status):
    response = await exhausted_client.request(
        "POST", "/ops/api/reset", json=RESET_BODY, headers=headers
    )
    assert response.status_code == status
    assert await exhausted_client.get_statuses() == [200 if status == 200 else 429]


async def test_get_does_not_reset(exhausted_client):
    assert (
        await exhausted_client.request("GET", "/ops/api/reset", json=RESET_BODY)
    ).status_code == 405
    assert await exhausted_client.get_statuses() == [429]


async def test_page_forbids_framing(exhausted_client):
    page = await exhausted_client.request("GET", "/ops/")
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"\xff", b"[]", b"{}", b"[" * 16_000, b'{"key": 1}', b'{"client": " "}'),
        *(rb'{"client": "\ud800"}', rb'{"key": "a\u0000"}', b'{"key": "%s"}' % (b"k" * 600)),
        b" " * 20_000,
    ],
    ids=lambda body: repr(body[:24]),
)
async def test_invalid_body_is_rejected_with_detail(exhausted_client, body):
    headers = {"Content-Type": "application/json"}
    for path in "/ops/api/lookup", "/ops/api/reset", "/ops/api/unban":
        response = await exhausted_client.request("POST", path, content=body, headers=headers)
        assert response.status_code == (413 if len(body) == 20_000 else 400)
        assert response.json().keys() == {"detail"}


@pytest.mark.parametrize(
    "minutes", ["0", "61", "-1", "²", "", "9" * 5000], ids=lambda text: text[:3]
)
async def test_invalid_minutes_is_rejected_with_detail(exhausted_client, minutes):
    response = await exhausted_client.request(
        "GET", "/ops/api/statistics", params={"minutes": minutes}
    )
    assert response.status_code == 400
    assert response.json() == {"detail": "minutes must be an integer from 1 to 60."}


def test_dashboard_works_standalone_nested_and_under_root_path(memory_limiter):
    dashboard = Dashboard(memory_limiter, authorize=lambda request: True)
    inner, outer = FastAPI(), FastAPI()
    inner.mount("/limits", dashboard)
    outer.mount("/t/{tenant}", inner)
    for app, root_path, path in (
        (dashboard, "", "/"),
        (dashboard, "/bare", "/bare"),
        (outer, "/edge", "/edge/t/acme/limits"),
    ):
        with TestClient(app, root_path=root_path) as client:
            page = client.get(path)
            assert "<title>Rate limits</title>" in page.text
            assert client.get(page.url.join("api/statistics")).json()["admitted"] == 0
            response = client.post(page.url.join("api/lookup"), json={"client": "user-a"})
            assert response.json() == {"clients": []}


@pytest.mark.parametrize("is_mounted", [True, False])
def test_errors_are_json_and_bypass_enclosing_exception_handlers(memory_limiter, is_mounted):
    app = dashboard = Dashboard(memory_limiter, authorize=lambda request: True)
    if is_mounted:
        handlers = dict.fromkeys([400, 404, 405], lambda request, error: PlainTextResponse("outer"))
        app = FastAPI(exception_handlers=handlers)
        app.mount("/", dashboard)
    expected = {
        "/missing": 404,
        "/index.html": 404,
        "/api/statistics/": 404,
        "/api/reset": 405,
        "/api/statistics?minutes=0": 400,
    }
    for path, status in expected.items():
        response = TestClient(app).get(path)
        assert (response.status_code, response.json().keys()) == (status, {"detail"})
        assert response.headers["cache-control"] == "no-store"


async def test_authorize_can_read_request_body(memory_limiter):
    async def is_user_a(request):
        return await request.json() == {"client": "user-a"}

    client = DashboardClient(build_dashboard_app(memory_limiter, authorize=is_user_a))
    assert await client.post("lookup", client="user-a") == {"clients": []}
