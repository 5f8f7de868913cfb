"""Client disconnects on a real server, with and without a `BaseHTTPMiddleware` in the stack."""

import asyncio
import gc
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response, StreamingResponse

from ratelimit_asgi import Charge, Concurrency, Rule, keys
from tests.support.integrations import ALL_INTEGRATIONS
from tests.support.markers import on_stores
from tests.support.polling import wait_until_async
from tests.support.routes import count_waiters
from tests.support.servers import run_uvicorn_thread

SLOT_LIMIT = Concurrency(1, queue=1)
LIMITS = [SLOT_LIMIT, "100/minute"]


@pytest.fixture(autouse=True)
def disable_garbage_collector():
    """Keep a finalizer from doing cleanup that the limiter has missed."""
    gc.disable()
    yield
    gc.enable()


async def start_post_request(url, body):
    """Return the response's reader, and a context manager that disconnects on exit."""
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    writer.write(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    return reader, closing(writer)


@on_stores("redis")
@pytest.mark.parametrize(
    ("integration_name", "other_middleware"),
    [
        *[(name, position) for name in ALL_INTEGRATIONS for position in ("absent", "outer")],
        # Without a `RateLimitMiddleware`, "inner" and "outer" build the same stack.
        *[(name, "inner") for name in ALL_INTEGRATIONS if name.endswith("middleware")],
    ],
)
async def test_disconnect_refunds_queued_request_and_settles_stream(
    make_custom_route, limiter, integration_name, other_middleware
):
    bodies = []

    async def respond(request):
        async def generate_chunks():
            try:
                while True:
                    yield b"x" * 2**20
                    await asyncio.sleep(0)
            finally:
                Charge.of(request).settle(7)

        bodies.append(await request.body())
        return StreamingResponse(generate_chunks()) if bodies[-1] == b"stream" else Response()

    async def is_queue_empty():
        return (await limiter.peek(SLOT_LIMIT, key=keys.everyone, name="all")).allowed

    async def is_settled():
        decision = await limiter.peek(LIMITS, key=keys.everyone, name="all")
        return [part.remaining for part in decision.parts] == [1, 100 - 7 - 30]

    rule = Rule(LIMITS, cost=30, key=keys.everyone, name="all")
    route = make_custom_route(limiter, integration_name, rule, respond=respond)
    if other_middleware != "absent":
        stack = route.app.user_middleware
        middleware = Middleware(
            BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request)
        )
        stack.insert(0 if other_middleware == "outer" else len(stack), middleware)
    with run_uvicorn_thread(route.app) as url:
        stream_reader, stream_connection = await start_post_request(url, b"stream")
        with stream_connection:
            assert b"200" in await stream_reader.readline()
            _, aborted_connection = await start_post_request(url, b"aborted")
            with aborted_connection:
                await wait_until_async(count_waiters)
            await wait_until_async(is_queue_empty)
            queued_reader, queued_connection = await start_post_request(url, b"queued")
            await wait_until_async(count_waiters)
        with queued_connection:
            assert b"200" in await queued_reader.readline()
        await wait_until_async(is_settled)
    assert bodies == [b"stream", b"queued"]
