"""The benchmark's route under each peer, configured as that peer's documentation recommends.

Each builder limits it to `amount` requests per `unit`, on the Redis at `url` (`None` for memory).
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

import ratelimit
import redis.asyncio
import redis_fastapi
import slowapi
import slowapi.errors
import slowapi.util
import traffik
import traffik.middleware
from fastapi import Depends, FastAPI, Request, Response
from ratelimit.backends.redis import RedisBackend
from ratelimit.backends.simple import MemoryBackend
from starlette.types import Scope
from throttled.asyncio import store as throttled_store
from throttled.asyncio.contrib import fastapi as throttled
from traffik.backends.inmemory import InMemoryBackend
from traffik.backends.redis.aioredis import RedisBackend as TraffikRedis

from benchmarks.apps import PATH, build_app


def build_slowapi_app(url: str | None, amount: int, unit: str, headers: bool) -> FastAPI:
    """Return an app with slowapi's decorator, which sends limit headers if `headers` is true."""
    app = FastAPI()
    app.state.limiter = limiter = slowapi.Limiter(
        slowapi.util.get_remote_address,
        storage_uri=url,
        headers_enabled=headers,
        key_style="endpoint",
        key_prefix=uuid4().hex[:9],
    )
    app.add_exception_handler(
        slowapi.errors.RateLimitExceeded, slowapi._rate_limit_exceeded_handler
    )

    @app.get(PATH)
    @limiter.limit(f"{amount}/{unit}")
    async def item(item_id: int, request: Request, response: Response) -> dict[str, int]:
        return {"id": item_id}

    return app


def build_throttled_app(url: str | None, amount: int, unit: str) -> FastAPI:
    """Return an app with throttled-py's decorator and middleware."""
    # The default size is 1,024 keys, so the store would evict clients and admit them again.
    memory = throttled_store.MemoryStore(options={"MAX_SIZE": 10_000})
    limiter = throttled.Limiter(
        f"{amount}/{unit[0]}",
        store=throttled_store.RedisStore(server=url) if url else memory,
        key_func=throttled.get_remote_address,
    )
    app = FastAPI()
    app.add_middleware(throttled.RateLimitMiddleware)
    app.add_exception_handler(
        throttled.RateLimitExceededError, throttled.rate_limit_exceeded_handler
    )

    @app.get(PATH)
    @limiter.limit()
    async def item(item_id: int, request: Request) -> dict[str, int]:
        return {"id": item_id}

    return app


def build_asgi_ratelimit_app(url: str | None, amount: int, unit: str) -> FastAPI:
    """Return an app with asgi-ratelimit's middleware."""

    async def identify_client(scope: Scope) -> tuple[str, str]:
        return scope["client"][0], "default"

    app = build_app()
    app.add_middleware(
        ratelimit.RateLimitMiddleware,
        authenticate=identify_client,
        backend=RedisBackend(redis.asyncio.from_url(url)) if url else MemoryBackend(),
        config={"^/": [ratelimit.Rule(**{unit: amount}, zone=uuid4().hex[:9])]},
    )
    return app


def build_traffik_app(url: str | None, amount: int, unit: str, per_route: bool) -> FastAPI:
    """Return an app with traffik's dependency if `per_route`, and otherwise its middleware."""
    name = uuid4().hex[:9]
    backend = TraffikRedis(url, namespace=name) if url else InMemoryBackend(namespace=name)
    throttle = traffik.HTTPThrottle(uid=name, rate=f"{amount}/{unit}", backend=backend)
    app = FastAPI(lifespan=backend.lifespan)
    if per_route:
        return build_app(app, dependencies=[Depends(throttle)])
    app.add_middleware(
        traffik.middleware.ThrottleMiddleware, middleware_throttles=[throttle], backend=backend
    )
    return build_app(app)


def build_redis_sdk_app(url: str | None, amount: int, unit: str) -> FastAPI | None:
    """Return an app with fastapi-redis-sdk's dependency, or `None` if there is no Redis `url`."""
    if url is None:
        return None
    os.environ["REDIS_URL"] = url
    app = FastAPI()
    redis_fastapi.FastAPIRedis(app).lifespan().rate_limiting()
    limit = redis_fastapi.rate_limit(f"{amount}/{unit}", scope=uuid4().hex[:9])
    return build_app(app, dependencies=[Depends(limit)])


@dataclass(frozen=True)
class Peer:
    """A peer's app builder, whether it limits per route, and whether it sends limit `headers`."""

    build: Callable[[str | None, int, str], FastAPI | None]
    per_route: bool
    headers: str


SLOWAPI = "slowapi, with headers"
PEERS = {
    SLOWAPI: Peer(partial(build_slowapi_app, headers=True), True, "yes"),
    "slowapi, its default": Peer(partial(build_slowapi_app, headers=False), True, "no"),
    "throttled-py": Peer(build_throttled_app, True, "yes"),
    "asgi-ratelimit": Peer(build_asgi_ratelimit_app, False, "no"),
    "traffik, middleware": Peer(partial(build_traffik_app, per_route=False), False, "no"),
    "traffik, dependency": Peer(partial(build_traffik_app, per_route=True), True, "no"),
    "fastapi-redis-sdk": Peer(build_redis_sdk_app, True, "its defaults"),
}
