"""The 429 response, custom refusal handlers, CORS and refused WebSocket handshakes."""

import pytest
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse

from ratelimit_asgi import ConfigError, RateLimitExceeded, RateLimitMiddleware
from tests.support.asgi import get_statuses, open_websocket, send_request
from tests.support.clock import START_TIME
from tests.support.integrations import define_rule
from tests.support.markers import on_integrations

ORIGIN = {"origin": "https://shop.test"}
PREFLIGHT = ORIGIN | {"access-control-request-method": "POST"}
LIMIT_HEADERS = {"retry-after", "ratelimit", "ratelimit-policy"} | {
    f"x-ratelimit-{suffix}" for suffix in ("limit", "remaining", "reset")
}


def get_exposed_headers(response):
    names = ",".join(response.headers.getlist("access-control-expose-headers")).lower().split(",")
    return {name.strip() for name in names}


def add_cors(app, position, **options):
    """Add CORS "inside" or "outside" the other middleware of `app`, or "around" `app`."""
    options = {"allow_origins": [ORIGIN["origin"]], "allow_methods": ["*"]} | options
    if position == "around":
        return CORSMiddleware(app, **options)
    app.add_middleware(CORSMiddleware, **options)
    if position == "inside":
        app.user_middleware.reverse()
    return app


async def get_second_response(app, **request_options):
    await send_request(app, **request_options)
    return await send_request(app, **request_options)


async def test_refusal_has_exact_headers_and_body(integration, make_limiter, clock):
    app = integration.build_app(
        make_limiter(documentation="https://shop.test/limits"), "30/minute", name="api"
    )
    await get_statuses(app, *"/" * 30)
    clock.advance(18.5)
    response = await send_request(app)
    assert (response.status, response.json) == (
        429,
        {
            "error": {
                "type": "rate_limit_exceeded",
                "message": "Limit of 30 requests per minute reached. Try again in 42 seconds.",
                "retryAfter": 42,
                "documentation": "https://shop.test/limits",
            }
        },
    )
    assert sorted(
        pair for pair in response.headers.items() if not pair[0].startswith("access-")
    ) == [
        ("cache-control", "no-store"),
        ("content-length", str(len(response.body))),
        ("content-type", "application/json"),
        ("ratelimit", '"api";a=0;w=42'),
        ("ratelimit-policy", '"api";q=30;w=60'),
        ("retry-after", "42"),
        ("x-ratelimit-limit", "30"),
        ("x-ratelimit-remaining", "0"),
        ("x-ratelimit-reset", str(START_TIME + 60)),
    ]


@on_integrations("middleware")
async def test_refusal_body_names_refusing_limit_and_omits_unset_link(integration, limiter):
    response = await get_second_response(integration.build_app(limiter, "9/hour; 1/second"))
    assert response.error == {
        "type": "rate_limit_exceeded",
        "message": "Limit of 1 request per second reached. Try again in 1 second.",
        "retryAfter": 1,
    }


@on_integrations("middleware")
async def test_jitter_increases_retry_after_in_header_and_body(integration, make_limiter):
    app = integration.build_app(make_limiter(jitter=3), "1/minute")
    await send_request(app)
    responses = [await send_request(app) for _ in range(100)]
    retry_afters = [int(response.headers["retry-after"]) for response in responses]
    assert {61, 62, 63} <= set(retry_afters) <= {60, 61, 62, 63}
    assert retry_afters == [response.error["retryAfter"] for response in responses]


@pytest.mark.parametrize("is_async", [False, True])
async def test_on_refusal_response_is_sent_with_limit_headers(integration, make_limiter, is_async):
    def refuse_sync(request, decision):
        return PlainTextResponse(f"{request.url.path} {decision.name} {decision.retry_after}", 503)

    async def refuse_async(request, decision):
        return refuse_sync(request, decision)

    limiter = make_limiter(on_refusal=refuse_async if is_async else refuse_sync)
    response = await get_second_response(integration.build_app(limiter, "1/minute", name="api"))
    assert (response.status, response.body, response.remaining) == (503, b"/ api 60.0", 0)
    assert response.headers.getlist("content-type") == ["text/plain; charset=utf-8"]
    assert response.headers["retry-after"] == "60"


@on_integrations("middleware", "dependency")
async def test_response_reused_by_on_refusal_is_not_mutated(integration, make_limiter, clock):
    shared_response = PlainTextResponse("no", 429, {"cache-control": "private"})
    app = integration.build_app(make_limiter(on_refusal=lambda *_: shared_response), "1/minute")
    await get_second_response(app)
    clock.advance(20)
    response = await send_request(app)
    assert response.headers.getlist("retry-after") == ["40"]
    assert response.headers.getlist("cache-control") == ["private"]


@on_integrations("middleware", "dependency")
async def test_on_refusal_returning_none_sends_default_refusal(integration, make_limiter):
    allowed_values = []
    app = integration.build_app(
        make_limiter(on_refusal=lambda _, decision: allowed_values.append(decision.allowed)),
        "1/minute",
    )
    assert ((await get_second_response(app)).error["retryAfter"], allowed_values) == (60, [False])


@on_integrations("middleware", "dependency")
async def test_on_refusal_returning_dict_raises(integration, make_limiter):
    app = integration.build_app(
        make_limiter(on_refusal=lambda *_: {"error": "slow down"}), "0/minute"
    )
    with pytest.raises(ConfigError, match="dict; return a Response"):
        await send_request(app)


@pytest.mark.parametrize("read_by_key", [False, True])
async def test_on_refusal_can_read_request_body(integration, make_limiter, read_by_key):
    async def echo_body(request, decision):
        return PlainTextResponse(await request.body(), 429)

    async def get_key(request):
        return (await request.body()).decode() if read_by_key else "a"

    app = integration.build_app(make_limiter(on_refusal=echo_body), "0/minute", key=get_key)
    assert (await send_request(app, "/", "POST", body=[b"a", b"b"])).body == b"ab"


@on_integrations("decorator", "starlette", "dependency")
@pytest.mark.parametrize("handler_key", [429, RateLimitExceeded])
async def test_app_handler_for_refusals_takes_precedence(integration, limiter, handler_key):
    def handle_refusal(request, error):
        return PlainTextResponse(f"wait {error.decision.retry_after}", 429, error.headers)

    app = integration.build_app(limiter, "1/minute")
    app.add_exception_handler(handler_key, handle_refusal)
    response = await get_second_response(app)
    actual = (response.body, response.headers["retry-after"], response.remaining)
    assert actual == (b"wait 60.0", "60", 0)


@pytest.mark.parametrize("error_class", [HTTPException, Exception])
async def test_generic_exception_handlers_do_not_handle_refusals(integration, limiter, error_class):
    app = integration.build_app(limiter, "1/minute")
    app.add_exception_handler(error_class, lambda *_: PlainTextResponse("general", 400))
    assert (await get_second_response(app)).error["type"] == "rate_limit_exceeded"


@pytest.mark.parametrize("position", ["inside", "outside"])
async def test_preflight_is_not_counted(integration, limiter, position):
    app = add_cors(integration.build_app(limiter, "1/minute"), position)
    assert await get_statuses(app, *["OPTIONS /"] * 5, headers=PREFLIGHT) == [200] * 5
    assert await get_statuses(app, "POST /", "POST /", headers=ORIGIN) == [200, 429]


async def test_request_resembling_preflight_is_counted(integration, limiter):
    app = integration.build_app_with_routes(
        limiter, {"OPTIONS,POST /": [define_rule("1/minute", name="both")]}
    )
    assert await get_statuses(app, "OPTIONS /", "OPTIONS /", headers=PREFLIGHT) == [200, 200]
    assert await get_statuses(app, "OPTIONS /", "OPTIONS /", headers=ORIGIN) == [200, 429]
    assert await get_statuses(app, "POST /", headers=PREFLIGHT) == [429]


@on_integrations("middleware", "dependency")
@pytest.mark.parametrize("position", ["inside", "outside", "around"])
@pytest.mark.parametrize("app_headers", [[], ["X-Custom"], ["Retry-After", "X-Custom"]], ids=str)
@pytest.mark.parametrize(
    "has_intermediate_middleware", [False, True], ids=["adjacent", "separated"]
)
async def test_cors_exposes_limit_headers_to_allowed_origin(
    integration, limiter, position, app_headers, has_intermediate_middleware
):
    app = integration.build_app(limiter, "1/minute")
    if has_intermediate_middleware:
        app.add_middleware(
            BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request)
        )
    app = add_cors(app, position, expose_headers=app_headers, allow_credentials=True)
    for status in 200, 429:
        response = await send_request(app, headers=ORIGIN)
        assert response.status == status
        assert response.headers.getlist("access-control-allow-origin") == [ORIGIN["origin"]]
        assert response.headers["access-control-allow-credentials"] == "true"
        assert get_exposed_headers(response) == LIMIT_HEADERS | {
            name.lower() for name in app_headers
        }


@on_integrations("middleware", "dependency")
@pytest.mark.parametrize("position", ["inside", "outside"])
async def test_refusal_is_not_readable_by_other_origin(integration, limiter, position):
    app = add_cors(integration.build_app(limiter, "1/minute"), position)
    response = await get_second_response(app, headers={"origin": "https://other.test"})
    assert (response.status, response.headers.get("access-control-allow-origin")) == (429, None)


async def test_custom_refusal_has_cors_headers(integration, make_limiter):
    limiter = make_limiter(on_refusal=lambda *_: PlainTextResponse("no", 429))
    response = await get_second_response(
        add_cors(integration.build_app(limiter, "1/minute"), "inside"), headers=ORIGIN
    )
    actual = (response.headers["access-control-allow-origin"], get_exposed_headers(response))
    assert actual == (ORIGIN["origin"], LIMIT_HEADERS)


async def test_parent_cors_applies_to_mounted_app_refusal(integration, limiter):
    app = FastAPI()
    app.middleware("http")(lambda request, call_next: call_next(request))
    app.mount("", integration.build_app(limiter, "1/minute"))
    app = add_cors(app, "outside", expose_headers=["X-Custom"])
    assert get_exposed_headers(await get_second_response(app, headers=ORIGIN)) == LIMIT_HEADERS | {
        "x-custom"
    }


@pytest.mark.parametrize(
    ("server_root_path", "app_root_path"), [("", ""), ("/api", ""), ("", "/api")]
)
@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
async def test_mounted_app_cors_applies_to_parent_refusal(limiter, server_root_path, app_root_path):
    app = FastAPI(root_path=app_root_path)
    app.mount("/open/inner", FastAPI())
    app.mount("/open", add_cors(FastAPI(), "outside", expose_headers=["X-Custom"]))
    app = RateLimitMiddleware(app, "0/minute", limiter=limiter)
    for path, allowed_origin in (
        ("/open/a", ORIGIN["origin"]),
        ("/open/inner/a", None),
        ("/a", None),
    ):
        response = await send_request(
            app, server_root_path + app_root_path + path, headers=ORIGIN, root_path=server_root_path
        )
        actual = (response.status, response.headers.get("access-control-allow-origin"))
        assert actual == (429, allowed_origin)
        assert get_exposed_headers(response) >= LIMIT_HEADERS


async def test_websocket_handshake_is_refused_with_429(integration, limiter):
    app = integration.build_app_with_routes(limiter, {"WEBSOCKET /": [define_rule("1/minute")]})
    first, second = await open_websocket(app), await open_websocket(app)
    assert (first.status, second.status, integration.served_paths) == (101, 429, ["/"])
    assert int(second.headers["retry-after"]) == second.error["retryAfter"] == 60
    actual = [message["type"] for message in second.messages]
    assert actual == ["websocket.http.response.start", "websocket.http.response.body"]


async def test_websocket_without_denial_extension_is_closed(integration, limiter):
    app = integration.build_app_with_routes(limiter, {"WEBSOCKET /": [define_rule("1/minute")]})
    first, second = [await open_websocket(app, denial=False) for _ in range(2)]
    assert (first.status, integration.served_paths) == (101, ["/"])
    assert [message["type"] for message in second.messages] == ["websocket.close"]


async def test_on_refusal_response_is_sent_to_websocket(integration, make_limiter):
    limiter = make_limiter(
        on_refusal=lambda websocket, _: PlainTextResponse(websocket.url.scheme, 429)
    )
    app = integration.build_app_with_routes(
        limiter, {"WEBSOCKET /": [define_rule("0/minute", key=lambda websocket: "a")]}
    )
    response = await open_websocket(app, scheme="ws")
    assert (response.messages[0]["type"], response.body) == ("websocket.http.response.start", b"ws")


@on_integrations("decorator", "starlette", "dependency")
async def test_websocket_and_http_route_on_one_path_count_separately(integration, limiter):
    app = integration.build_app_with_routes(
        limiter, {"WEBSOCKET /": [define_rule("1/minute")], "/": [define_rule("1/minute")]}
    )
    assert [(await open_websocket(app)).status, (await send_request(app)).status] == [101, 200]
