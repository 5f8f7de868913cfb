"""The middleware on apps that are not built on Starlette."""

import falcon.asgi
import pytest

from ratelimit_asgi import RateLimitMiddleware, Rule, keys
from tests.support.asgi import get_statuses, minimal_app, open_websocket, send_request


class EchoResource:
    async def on_get(self, request, response, name):
        response.media = {"name": name}

    async def on_post(self, request, response, name):
        response.media = await request.get_media()

    async def on_websocket(self, request, websocket, name):
        await websocket.accept()


@pytest.fixture
def falcon_app():
    app = falcon.asgi.App()
    app.add_route("/{name}", EchoResource())
    return app


async def test_falcon_app_is_limited(falcon_app, limiter):
    rules = [Rule("1/minute", path="/login", methods=["GET"])]
    app = RateLimitMiddleware(
        falcon_app, "3/minute", rules=rules, exempt="/health", limiter=limiter
    )
    first = await send_request(app, "/a")
    assert (first.json, first.remaining) == ({"name": "a"}, 2)
    statuses = await get_statuses(app, "/login", "/login", "/a/b", "/a", "/health")
    assert statuses == [200, 429, 404, 429, 200]
    assert (await send_request(app, "/a")).error["type"] == "rate_limit_exceeded"


async def test_falcon_receives_body_read_by_key_function(falcon_app, limiter):
    async def get_account(request):
        return (await request.json())["account"]

    app = RateLimitMiddleware(falcon_app, Rule("1/minute", key=get_account), limiter=limiter)
    headers = {"content-type": "application/json", "content-length": "14"}
    response = await send_request(app, "/a", "POST", body=[b'{"account"', b": 1}"], headers=headers)
    assert (response.json, response.remaining) == ({"account": 1}, 0)


async def test_falcon_websocket_is_limited(falcon_app, limiter):
    app = RateLimitMiddleware(falcon_app, "1/minute", limiter=limiter)
    first, second = [await open_websocket(app, "/a") for _ in range(2)]
    assert (first.status, first.remaining, second.status) == (101, 0, 429)


async def test_scope_with_only_required_keys_is_limited(limiter):
    middleware = RateLimitMiddleware(minimal_app, "1/minute", limiter=limiter)

    async def app(scope, receive, send):
        required_keys = "type", "asgi", "http_version", "method", "path", "query_string", "headers"
        await middleware({name: scope[name] for name in required_keys}, receive, send)

    first, second = await send_request(app), await send_request(app)
    assert (first.status, first.body, first.remaining, second.status) == (200, b"ok", 0, 429)


async def test_iterator_headers_are_extended_and_other_messages_unchanged(limiter):
    hint = {"type": "http.response.early_hint", "links": []}
    trailers = {"type": "http.response.trailers", "headers": [(b"x-sum", b"1")]}

    async def inner_app(scope, receive, send):
        headers = iter([[b"x-custom", b"1"]])
        await send(hint)
        await send(
            {"type": "http.response.start", "status": 200, "headers": headers, "trailers": 1}
        )
        await send({"type": "http.response.body"})
        await send(trailers)

    app = RateLimitMiddleware(inner_app, "1/minute", limiter=limiter)
    first, start, _, last = (await send_request(app)).messages
    assert (first, last, start["trailers"]) == (hint, trailers, 1)
    assert (start["headers"][0], len(start["headers"])) == ([b"x-custom", b"1"], 6)


@pytest.mark.parametrize("scope_type", ["lifespan", "custom"])
async def test_other_scope_types_are_forwarded_unchanged(limiter, scope_type):
    calls = []

    async def inner_app(*arguments):
        calls.append(arguments)

    await RateLimitMiddleware(inner_app, "0/minute", limiter=limiter)(
        {"type": scope_type}, "receive", "send"
    )
    assert calls == [({"type": scope_type}, "receive", "send")]


async def test_acquire_refusal_in_plain_asgi_app_becomes_429(limiter):
    async def inner_app(scope, receive, send):
        async with limiter.acquire("1/minute", key=keys.everyone, max_wait=0):
            await minimal_app(scope, receive, send)

    statuses = await get_statuses(RateLimitMiddleware(inner_app, limiter=limiter), "/", "/")
    assert statuses == [200, 429]
