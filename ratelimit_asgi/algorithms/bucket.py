"""The token bucket and the leaky bucket, which share one implementation."""

from typing import override

from .base import NEVER, Algorithm, EntryReader, Result, State, read_lua_source
from .rates import require_integer

# About 142 years. A longer time, added to the clock, would not be exact in Lua.
_MAX_DRAIN_TIME = 2**52


class Bucket(Algorithm):
    """A counter of used units that drains at `amount` units per `period`.

    The state is:

    started_at  when the bucket was last empty
    updated_at  when `used` and `progress` were computed
    used        the units in the bucket, including the one that is draining
    progress    the drained fraction of that unit, multiplied by `period` to avoid rounding
    """

    lua = read_lua_source("bucket")
    usage_depends_on_rate = True

    @override
    def take(self, state: State | None, now: int, cost: int, entry: EntryReader) -> Result:
        started_at, updated_at, used, progress = state or (now, now, 0, 0)
        if now > updated_at:
            drained, progress = divmod((now - updated_at) * self.amount + progress, self.period)
            updated_at, used = now, used - drained
        if used <= 0:
            started_at, used, progress = updated_at, 0, 0
        delay = 0
        if used and self.delays_hits:
            delay = self._get_drained_at(used, updated_at, progress) - now
        used += cost
        wait, remaining = 0, self.capacity - used
        if self.never_admits(cost):
            wait = NEVER
        elif remaining < 0:
            wait = self._get_drained_at(-remaining, updated_at, progress) - now
        refill = self._get_drained_at(1, updated_at, progress) - now
        expires = self._get_drained_at(used, updated_at, progress) if used else now
        outcome = wait, max(remaining, 0), refill, expires, updated_at, delay
        return outcome, (started_at, updated_at, used, progress), None

    @override
    def refund(
        self, state: State | None, now: int, cost: int, entry: EntryReader, receipt: int
    ) -> Result:
        if state:
            started_at, updated_at, used, progress = state
            if receipt >= started_at:
                state = started_at, updated_at, used - cost, progress
        return self.take(state, now, 0, entry)

    def _get_drained_at(self, units: int, updated_at: int, progress: int) -> int:
        """Return the Unix time at which `units` more units will have drained."""
        drain_time = -((progress - units * self.period) // (self.amount or 1))
        return updated_at + (drain_time if drain_time < _MAX_DRAIN_TIME else _MAX_DRAIN_TIME)

    @override
    def lua_arguments(self, now: int) -> tuple[int, ...]:
        return *super().lua_arguments(now), int(self.delays_hits)

    @override
    def get_max_hits(self, duration: int, cost: int) -> int:
        return (self.capacity + duration * self.amount // self.period) // cost

    @override
    def get_max_burst(self, cost: int) -> int:
        return self.capacity // cost


class TokenBucket(Bucket):
    """Admits `burst` units at once (by default the amount), and refills them at `rate`."""

    kind = "token-bucket"

    def __init__(self, rate: str, burst: int | None = None) -> None:
        super().__init__(rate)
        if burst is not None:
            self.capacity = require_integer(burst, "burst", minimum=1) if self.amount else 0

    @override
    def is_unreachable_behind(self, outer: Algorithm, *, outer_cost: int, cost: int) -> bool:
        max_burst = outer.get_max_burst(outer_cost)
        if max_burst is None or max_burst * cost >= self.capacity:
            return False
        # The outer limit's average rate, in hits, must not exceed the refill rate.
        return outer.amount * cost * self.period <= self.amount * outer_cost * outer.period

    def __str__(self) -> str:
        return f"{super().__str__()} burst {self.capacity}"


class LeakyBucket(Bucket):
    """Admits one hit immediately, and delays up to `queue` more (by default the amount).

    Delayed hits proceed in order, evenly spaced at `rate`. Use it for a back end that cannot
    handle bursts.
    """

    # It delays hits even if its queue never fills, so no outer limit makes it unreachable.

    kind = "leaky-bucket"
    delays_hits = True

    def __init__(self, rate: str, queue: int | None = None) -> None:
        super().__init__(rate)
        self.queue = self.amount if queue is None else require_integer(queue, "queue")
        self.capacity = self.queue + 1 if self.amount else 0

    def __str__(self) -> str:
        return f"{super().__str__()} queue {self.queue}"
