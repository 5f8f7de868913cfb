"""Implements `limit=`: schedules evenly spaced requests through a `Limiter`."""

from time import monotonic

from ratelimit_asgi.algorithms import (
    SECOND,
    Algorithm,
    LeakyBucket,
    Limit,
    RollingWindow,
    parse_limits,
)
from ratelimit_asgi.algorithms.rates import MAX_PERIOD, MILLISECOND
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.limiter import Limiter

# Network latency varies, so sending at exactly the server's rate would sometimes exceed it.
_HEADROOM_PERCENT = 5

# Only the head of each transport's queue calls the limiter, so this many can share a host.
_QUEUE_SIZE = 100_000


class Pacer:
    """Paces the requests to each host at `limit`, counted by `limiter` (`None` creates one).

    Of the bare rates in `limit`, the one with the shortest period sets the interval between
    requests, and the others are upper bounds. An explicit algorithm is applied unchanged.
    """

    def __init__(self, limit: Limit, limiter: Limiter | None) -> None:
        algorithms = parse_limits(limit)
        for algorithm in algorithms:
            if algorithm.holds_slot:
                raise ConfigError(
                    "limit must be a rate, got a concurrency limit; "
                    f"use concurrency={algorithm.amount}"
                )
            if not algorithm.amount:
                raise ConfigError(f"limit must allow at least 1 request, got {algorithm.rate!r}")
        if not isinstance(limiter, Limiter | None):
            raise ConfigError(
                "limiter must be a Limiter, such as Limiter(store_url), "
                f"got {type(limiter).__name__}"
            )
        self._limiter = limiter or Limiter()
        limits = [algorithm for algorithm in algorithms if not algorithm.is_bare_rate]
        self._bucket: LeakyBucket | None = None
        if rates := [algorithm for algorithm in algorithms if algorithm.is_bare_rate]:
            shortest, *longer = sorted(rates, key=lambda rate: (rate.period, rate.amount))
            self._bucket = LeakyBucket(_add_headroom(shortest), queue=_QUEUE_SIZE)
            limits += [self._bucket, *(RollingWindow(_add_headroom(rate)) for rate in longer)]
        # The limiter validates a list on every call, but not a single algorithm.
        self._limit: Limit = limits if len(limits) > 1 else limits[0]

    async def wait_for_send_time(self, host: str) -> float:
        """Wait for the next send time of `host`, and return it on the monotonic clock."""
        started_at = monotonic()
        async with self._limiter.acquire(self._limit, key=host) as decision:
            return started_at + decision.delay

    async def compensate_for_latency(self, host: str, scheduled_at: float) -> None:
        """Skip one send time if a request may have reached `host` late.

        Call it when the response arrives. `scheduled_at` is the result of `wait_for_send_time`.
        """
        latency = (monotonic() - scheduled_at) * SECOND
        if self._bucket and latency > self._bucket.period * _HEADROOM_PERCENT / 100:
            await self._limiter.hit(self._bucket, key=host)


def _add_headroom(limit: Algorithm) -> str:
    """Return the rate of `limit` as text, with its period extended by `_HEADROOM_PERCENT`."""
    period = min(limit.period * (100 + _HEADROOM_PERCENT) // 100, MAX_PERIOD)
    return f"{limit.amount}/{period // MILLISECOND}ms"
