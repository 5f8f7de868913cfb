"""The app for multi-worker servers. Each response has its worker's process ID in `X-Worker`."""

import os
import time

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from ratelimit_asgi import Limiter, RateLimitMiddleware


async def respond_ok(request):
    return PlainTextResponse("ok")


async def block_worker(request):
    time.sleep(0.002)  # While this worker is blocked, another one accepts the next connection.
    return PlainTextResponse("ok")


def build_limited_app(limit, **options):
    middleware = Middleware(RateLimitMiddleware, limit=limit, **options)
    return Starlette(routes=[Route("/", respond_ok)], middleware=[middleware])


def build_mounts(name, *stores):
    """Return a mount at `/name-index` for each of `stores`, each with a separate limiter."""
    return [
        Mount(f"/{name}-{index}", build_limited_app("10/hour", limiter=Limiter(store, timeout=1)))
        for index, store in enumerate(stores)
    ]


routes = [
    Route("/worker", block_worker),
    Mount("/default", build_limited_app("100/minute")),
    Mount("/large", build_limited_app("1500/hour")),
    Mount("/implicit-0", build_limited_app("10/hour")),
    Mount("/implicit-1", build_limited_app("10/hour")),
    *build_mounts("explicit", None, None),
]
if redis_url := os.getenv("TEST_STORE"):
    routes += [
        Mount("/redis", build_limited_app("100/minute", limiter=Limiter(redis_url))),
        *build_mounts("database", f"{redis_url}/1", f"{redis_url}/2"),
    ]
inner_app = Starlette(routes=routes)


async def app(scope, receive, send):
    async def send_with_worker_header(message):
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"x-worker", b"%d" % os.getpid())]
        await send(message)

    await inner_app(scope, receive, send_with_worker_header)
