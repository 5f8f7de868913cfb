"""Admitted responses gain the limit headers, and are otherwise unchanged."""

import asyncio

import pytest
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, PlainTextResponse, RedirectResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware

from ratelimit_asgi import Concurrency, RateLimitMiddleware, Rule, TokenBucket
from tests.support.asgi import get_statuses, minimal_app, send_request, start_request
from tests.support.clock import START_TIME
from tests.support.integrations import define_rule
from tests.support.markers import on_integrations

LIMIT_HEADERS = [
    "x-ratelimit-limit",
    "x-ratelimit-remaining",
    "x-ratelimit-reset",
    "ratelimit",
    "ratelimit-policy",
]


class Item(BaseModel):
    name: str


def get_limit_headers(response):
    """Return the value of each limit header, which must occur exactly once."""
    return [value for name in LIMIT_HEADERS for [value] in [response.headers.getlist(name)]]


async def forward_request(request, call_next):
    return await call_next(request)


def build_app_with_response_types():
    app = FastAPI()
    app.get("/dict")(lambda: {"a": 1})
    app.get("/model")(lambda: Item(name="tea"))
    app.get("/response")(lambda: PlainTextResponse("created", 201, {"x-custom": "1"}))
    app.get("/redirect")(lambda: RedirectResponse("/dict"))
    app.get("/empty", status_code=204)(lambda: None)
    app.get("/invalid")(lambda required: None)

    @app.get("/raised")
    def raise_not_found():
        raise HTTPException(404, "gone")

    return app


@pytest.mark.parametrize(
    "path",
    ["/dict", "/model", "/response", "/redirect", "/empty", "/invalid", "/raised", "/missing"],
)
async def test_middleware_adds_only_limit_headers(limiter, path):
    app = build_app_with_response_types()
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="5/minute")
    limited, unlimited = (
        await send_request(app, path),
        await send_request(build_app_with_response_types(), path),
    )
    assert (limited.status, limited.body) == (unlimited.status, unlimited.body)
    assert [
        pair for pair in limited.headers.items() if pair[0] not in LIMIT_HEADERS
    ] == unlimited.headers.items()
    assert get_limit_headers(limited)[:2] == ["5", "4"]


async def test_mutating_sent_headers_does_not_affect_other_clients(limiter):
    middleware = RateLimitMiddleware(minimal_app, Rule("50/minute", name="v-1"), limiter=limiter)

    async def app(scope, receive, send):
        async def send_and_clear_headers(message):
            await send({**message, "headers": [*message.get("headers", ())]})
            message.get("headers", []).clear()

        await middleware(scope, receive, send_and_clear_headers)

    for remaining in reversed(range(50)):
        for client in "192.0.2.1", "192.0.2.2":
            state, policy = f'"v-1";a={remaining};w=60', '"v-1";q=50;w=60'
            expected = ["50", f"{remaining}", f"{START_TIME + 60:.0f}", state, policy]
            assert get_limit_headers(await send_request(app, client=(client, 5000))) == expected


@on_integrations("decorator", "starlette", "dependency")
@pytest.mark.parametrize(("outer_amount", "inner_amount"), [(10, 3), (3, 10)])
async def test_stacked_checks_report_stricter_limit_once(
    integration, limiter, outer_amount, inner_amount
):
    app = integration.build_app(limiter, f"{inner_amount}/minute")
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit=f"{outer_amount}/minute")
    responses = [await send_request(app) for _ in range(4)]
    actual = [get_limit_headers(response)[:2] for response in responses]
    assert actual == [["3", "2"], ["3", "1"], ["3", "0"], ["3", "0"]]
    assert get_limit_headers(responses[0])[4].count(";q=") == 2
    assert len(responses[3].headers.getlist("retry-after")) == 1


async def test_streamed_and_file_bodies_are_complete(limiter, tmp_path):
    content = bytes(range(256)) * 4096
    (tmp_path / "big").write_bytes(content)
    app = FastAPI()
    app.get("/stream")(lambda: StreamingResponse(iter("0123456789")))
    app.mount("/static", StaticFiles(directory=tmp_path))
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="5/minute")
    for path, body in ("/stream", b"0123456789"), ("/static/big", content):
        response = await send_request(app, path)
        assert [message["type"] for message in response.messages].count("http.response.start") == 1
        assert (response.body, get_limit_headers(response)[0]) == (body, "5")
        assert len(response.messages) > 10


@on_integrations("middleware", "decorator", "starlette")
async def test_stream_headers_are_sent_before_first_chunk(integration, limiter):
    stream_started, chunk_ready = asyncio.Event(), asyncio.Event()

    async def generate_chunks():
        stream_started.set()
        await chunk_ready.wait()
        yield "late"

    async def respond(request):
        return StreamingResponse(generate_chunks())

    app = integration.build_app_with_routes(limiter, {"/": [define_rule("5/minute")]}, respond)
    response = start_request(app)
    await stream_started.wait()
    assert (response.status, response.remaining, response.body) == (200, 4, b"")
    chunk_ready.set()
    assert (await response).body == b"late"


async def test_limit_headers_have_exact_values(integration, limiter, clock):
    rules = [
        define_rule("5/minute", name="api"),
        define_rule(TokenBucket("10/second", burst=30), name="burst"),
    ]
    app = integration.build_app_with_routes(limiter, {"/": rules})
    clock.advance(0.5)
    await send_request(app)
    clock.advance(10)
    assert get_limit_headers(await send_request(app)) == [
        "5",
        "3",
        str(START_TIME + 71),
        '"api";a=3;w=50, "burst";a=29;w=1',
        '"api";q=5;w=60, "burst";q=10;w=1',
    ]


@on_integrations("middleware")
@pytest.mark.parametrize(
    ("limit", "name", "policy"),
    [
        ("5/250ms", "fast", '"fast";q=5'),
        (Concurrency(3), "slots", '"slots";q=3;qu="concurrent-requests"'),
        ("1/hour", 'é "a"\\\r\n100%', '"%C3%A9 %22a%22%5C%0D%0A100%25";q=1;w=3600'),
    ],
)
async def test_policy_header_is_valid_structured_field(integration, limiter, limit, name, policy):
    response = await send_request(integration.build_app(limiter, limit, name=name))
    assert response.headers["ratelimit-policy"] == policy


@on_integrations("middleware")
async def test_policy_names_are_unique_ignoring_case(integration, limiter):
    rules = [define_rule("1/second; 9/hour", name="api"), define_rule("1/second", name="API")]
    app = integration.build_app_with_routes(limiter, {"/": rules})
    policy = (await send_request(app)).headers["ratelimit-policy"]
    assert len(set(policy.lower().split('"')[1::2])) == 3


async def test_shadow_rule_adds_no_headers(integration, limiter):
    app = integration.build_app(limiter, "0/minute", shadow=True)
    response = await send_request(app)
    assert (response.status, set(response.headers) & set(LIMIT_HEADERS)) == (200, set())


async def test_reused_exception_gets_current_headers_without_mutation(integration, limiter):
    shared_error = HTTPException(404, "gone", {"x-custom": "1"})

    async def respond(request):
        raise shared_error

    app = integration.build_app_with_routes(
        limiter, {"/": [define_rule("5/minute")], "/unlimited": []}, respond
    )
    responses = [await send_request(app) for _ in range(2)]
    actual = [
        (response.status, response.remaining, response.headers["x-custom"])
        for response in responses
    ]
    assert actual == [(404, 4, "1"), (404, 3, "1")]
    assert "ratelimit" not in (await send_request(app, "/unlimited")).headers


@on_integrations("middleware", "decorator", "starlette")
@pytest.mark.parametrize("limit", ["5/minute", ["5/minute", Concurrency(9)]], ids=["rate", "slots"])
async def test_reused_response_gets_current_headers_without_mutation(integration, limiter, limit):
    shared_response = PlainTextResponse("ok")
    shared_response.headers["X-RateLimit-Limit"] = "from the endpoint"
    original_headers = list(shared_response.raw_headers)

    async def respond(request):
        return shared_response

    app = integration.build_app_with_routes(limiter, {"/": [define_rule(limit)]}, respond)
    actual = [get_limit_headers(await send_request(app))[:2] for _ in range(2)]
    assert actual == [["5", "4"], ["5", "3"]]
    assert shared_response.raw_headers == original_headers


@on_integrations("middleware", "decorator", "starlette")
async def test_file_response_supports_range_requests(integration, limiter, tmp_path):
    (tmp_path / "file").write_text("0123456789")

    async def respond(request):
        return FileResponse(tmp_path / "file")

    app = integration.build_app_with_routes(limiter, {"/": [define_rule("5/minute")]}, respond)
    response = await send_request(app, headers={"range": "bytes=2-4"})
    assert (response.status, response.body, response.remaining) == (206, b"234", 4)
    assert response.headers["content-length"] == "3"


@pytest.mark.parametrize("has_middleware", [False, True])
async def test_surrounding_middleware_preserves_headers_and_refusal(
    integration, limiter, has_middleware
):
    app = integration.build_app(limiter, "1/minute")
    app.add_middleware(BaseHTTPMiddleware, dispatch=forward_request)
    if has_middleware:
        app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="5/minute")
    app.add_middleware(GZipMiddleware, minimum_size=1)
    app.add_middleware(BaseHTTPMiddleware, dispatch=forward_request)
    first, second = await send_request(app), await send_request(app)
    actual = (first.status, get_limit_headers(first)[:2], get_limit_headers(second)[:2])
    assert actual == (200, ["1", "0"], ["1", "0"])
    assert second.error["retryAfter"] == 60


async def test_middleware_without_rules_adds_dependency_headers(limiter):
    app = FastAPI(dependencies=[limiter.depends("5/minute")])
    app.get("/")(lambda: PlainTextResponse("ok"))
    app.get("/invalid")(lambda required: None)
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    assert [(await send_request(app, path)).remaining for path in ("/", "/invalid")] == [4, 4]


async def test_endpoint_error_propagates_and_request_is_counted(integration, limiter):
    async def respond(request):
        raise ZeroDivisionError

    app = integration.build_app_with_routes(limiter, {"/": [define_rule("1/minute")]}, respond)
    with pytest.raises(ZeroDivisionError):
        await send_request(app)
    assert await get_statuses(app, "/") == [429]


async def test_request_retried_within_app_is_counted_each_time(integration, limiter):
    app = integration.build_app(limiter, "5/minute")

    async def call_app_twice(scope, receive, send):
        await app(scope, receive, lambda _: asyncio.sleep(0))
        await app(scope, receive, send)

    assert get_limit_headers(await send_request(call_app_twice))[1] == "3"


async def test_nested_request_has_independent_headers(limiter):
    inner_app = RateLimitMiddleware(minimal_app, "9/minute", limiter=limiter)
    app = FastAPI()

    @app.get("/")
    @limiter.limit("2/minute")
    async def endpoint(request: Request):
        return (await send_request(inner_app)).remaining

    response = await send_request(app)
    assert (response.json, response.remaining) == (8, 1)
