"""The routes that receive the page's traffic patterns."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from ratelimit_asgi import (
    Charge,
    FixedWindow,
    LeakyBucket,
    Limiter,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
)

RATE = "5/2s"
ALGORITHMS = frozendict(
    {
        "fixed-window": FixedWindow(RATE),
        "sliding-window": SlidingWindow(RATE),
        "sliding-log": SlidingLog(RATE),
        "token-bucket": TokenBucket(RATE),
        # One immediate and four queued requests make a burst of five, like the others.
        "leaky-bucket": LeakyBucket(RATE, queue=4),
    }
)
# A browser opens six connections to a host, and needs a free one to receive the refusals.
MAX_QUEUE_SIZE = 5


async def get_queue_delay(request: Request) -> dict[str, float]:
    """Return the number of seconds for which the request was queued."""
    return {"heldFor": Charge.of(request).decision.delay}


async def build_queue_limit(
    room: Annotated[int, Query(ge=0, le=MAX_QUEUE_SIZE)] = 3,
) -> LeakyBucket:
    """Return a leaky bucket whose queue size is the query parameter `room`."""
    return LeakyBucket("1/second", queue=room)


def create_experiment_router(limiter: Limiter) -> APIRouter:
    """Return the router for the algorithm, retry and queue experiments."""
    router = APIRouter(prefix="/api")

    # Each `run` value has its own counter. Only a demo should let clients choose their key.
    async def get_run_key(request: Request, run: str = "") -> tuple[str, str]:
        return str(limiter.address(request)), run

    limits = {f"algorithms/{name}": algorithm for name, algorithm in ALGORITHMS.items()}
    for path, limit in {**limits, "shared": "2/2s", "queue": Depends(build_queue_limit)}.items():
        name = path.removeprefix("algorithms/")
        dependency = limiter.depends(limit, key=Depends(get_run_key), name=name)
        router.add_api_route(f"/{path}", get_queue_delay, name=name, dependencies=[dependency])

    @router.get("/time")
    async def get_server_time() -> dict[str, float]:
        """Return the Unix time in seconds, from which the page computes the next window edge."""
        return {"now": time.time()}

    return router
