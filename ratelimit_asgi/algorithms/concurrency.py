"""A limit on requests in flight: leased slots, and a FIFO queue of waiters."""

from typing import override

from ratelimit_asgi._support.validation import require_seconds
from ratelimit_asgi.errors import ConfigError

from .base import (
    DELAY,
    NEVER,
    Algorithm,
    EntryReader,
    EntryWrites,
    Outcome,
    Result,
    State,
    read_lua_source,
)
from .rates import SECOND, parse_duration, require_integer

DEFAULT_MAX_WAIT = 30
DEFAULT_LEASE = "10 seconds"

# Reported as the wait, refill and delay, because the time of the next release is unknown.
_ESTIMATED_WAIT = SECOND


class Concurrency(Algorithm):
    """Admits at most `amount` requests in flight.

    Up to `queue` more wait in FIFO order, each for at most `max_wait` seconds. `lease` is a
    duration: the slots of a process that has died expire within twice that time.
    """

    # A waiter's outcome has a delay, and its ticket as the receipt. In `renew`, `keep` and
    # `refund`, `cost` is the number of slots held: 1, or 0 for a waiter.

    kind = "concurrency"
    lua = read_lua_source("concurrency")
    refusal_type = "concurrency_exceeded"
    pinned = True
    holds_slot = True
    delays_hits = True

    def __init__(
        self,
        amount: int,
        queue: int = 0,
        max_wait: float = DEFAULT_MAX_WAIT,
        *,
        lease: str = DEFAULT_LEASE,
    ) -> None:
        self.amount = self.capacity = require_integer(amount, "the amount of a Concurrency")
        self.queue = require_integer(queue, "queue")
        self.max_wait = require_seconds(max_wait, "max_wait")
        self.period = parse_duration(lease)
        if self.period < SECOND // 10:
            raise ConfigError(f"lease must be 100 ms or more to allow renewal, got {lease!r}")

    @override
    def take(self, state: State | None, now: int, cost: int, entry: EntryReader) -> Result:
        semaphore = _SemaphoreState(self, state, now, entry)
        if not self.amount:
            return semaphore.build_result(wait=NEVER)
        return semaphore.acquire_or_enqueue() if cost else semaphore.build_result()

    def renew(
        self, state: State | None, now: int, cost: int, entry: EntryReader, receipt: int
    ) -> Result:
        """Extend the lease of a slot, or of a waiter, which gets a slot if one is free for it."""
        semaphore = _SemaphoreState(self, state, now, entry)
        if cost:
            semaphore.release_slot(receipt)
        elif not semaphore.has_waiter(receipt):
            return semaphore.acquire_or_enqueue()
        elif receipt - semaphore.head >= semaphore.free_slots:
            return semaphore.refresh_waiter(receipt)
        else:
            semaphore.remove_waiter(receipt)
        semaphore.current_slots += 1
        return semaphore.build_result()

    def keep(
        self, state: State | None, now: int, cost: int, entry: EntryReader, receipt: int
    ) -> Result:
        """Extend a queued waiter's lease. It never grants a slot, so its outcome can be ignored."""
        semaphore = _SemaphoreState(self, state, now, entry)
        if not cost and semaphore.has_waiter(receipt):
            return semaphore.refresh_waiter(receipt)
        return semaphore.build_result()

    @override
    def refund(
        self, state: State | None, now: int, cost: int, entry: EntryReader, receipt: int
    ) -> Result:
        semaphore = _SemaphoreState(self, state, now, entry)
        if cost:
            semaphore.release_slot(receipt)
        elif semaphore.has_waiter(receipt):
            semaphore.remove_waiter(receipt)
        return semaphore.build_result()

    @override
    def get_charged_units(self, cost: int, outcome: Outcome) -> int:
        return 0 if outcome[DELAY] else 1

    @override
    def lua_arguments(self, now: int) -> tuple[int, ...]:
        return self.amount, self.period, self.queue

    @override
    def is_unreachable_behind(self, outer: Algorithm, *, outer_cost: int, cost: int) -> bool:
        return outer.holds_slot and outer.amount < self.amount

    @override
    def format_without_amount(self) -> str:
        return "? at once"

    def __str__(self) -> str:
        return f"{self.amount} at once" + (f" queue {self.queue}" if self.queue else "")


class _SemaphoreState:
    """One key's state, advanced to `now`, which one step then modifies in place.

    The stored state is:

    updated_at      the time of the latest step
    current_slots   slots acquired or renewed in the lease period that contains `updated_at`
    previous_slots  slots last renewed in the period before; older slots have expired
    head, tail      the queued tickets are in `range(head, tail)`, which may have gaps
    waiter_count    the number of queued tickets

    A ticket is the index of a waiter's entry, which holds the time of its latest refresh.
    """

    def __init__(
        self, limit: Concurrency, state: State | None, now: int, entry: EntryReader
    ) -> None:
        self.limit, self.now, self.entry = limit, now, entry
        self.writes: EntryWrites = {}
        # Tickets start at `now`, so that a ticket from an expired state matches none in this one.
        saved_at, current_slots, previous_slots, self.head, self.tail, self.waiter_count = (
            state or (now, 0, 0, now, now, 0)
        )
        self.updated_at = max(now, saved_at)
        if elapsed_periods := self.updated_at // limit.period - saved_at // limit.period:
            previous_slots, current_slots = current_slots if elapsed_periods == 1 else 0, 0
        self.current_slots, self.previous_slots = current_slots, previous_slots
        # Remove expired waiters, and gaps, from the head of the queue.
        while self.head < self.tail:
            if waiter := entry(self.head):
                (refreshed_at,) = waiter
                if refreshed_at + limit.period > self.updated_at:
                    break
                self.remove_waiter(self.head)
            self.head += 1

    @property
    def free_slots(self) -> int:
        """The number of slots that are not leased."""
        return max(self.limit.amount - self.current_slots - self.previous_slots, 0)

    def has_waiter(self, ticket: int) -> bool:
        """Return whether `ticket` is in the queue."""
        return self.head <= ticket < self.tail and self.entry(ticket) is not None

    def acquire_or_enqueue(self) -> Result:
        """Acquire a slot that no waiter needs, else join the queue, or refuse if it is full."""
        if self.waiter_count < self.free_slots:
            self.current_slots += 1
            return self.build_result()
        if self.waiter_count - self.free_slots >= self.limit.queue:
            return self.build_result(wait=_ESTIMATED_WAIT)
        self.tail += 1
        self.waiter_count += 1
        return self.refresh_waiter(self.tail - 1)

    def refresh_waiter(self, ticket: int) -> Result:
        """Restart the lease of `ticket`, and return a waiter's result."""
        self.writes[ticket] = (self.updated_at,)
        return self.build_result(ticket=ticket)

    def remove_waiter(self, ticket: int) -> None:
        """Remove `ticket` from the queue."""
        self.writes[ticket] = None
        self.waiter_count -= 1

    def release_slot(self, receipt: int) -> None:
        """Release the slot that was acquired or renewed at the time `receipt`, unless expired."""
        elapsed_periods = self.updated_at // self.limit.period - receipt // self.limit.period
        if elapsed_periods == 0 and self.current_slots:
            self.current_slots -= 1
        elif elapsed_periods == 1 and self.previous_slots:
            self.previous_slots -= 1

    def build_result(self, wait: int = 0, ticket: int | None = None) -> Result:
        """Return the step's result. `ticket` is `None` unless the caller is now a waiter."""
        updated_at, lease, waiter_count = self.updated_at, self.limit.period, self.waiter_count
        current_slots, previous_slots = self.current_slots, self.previous_slots
        in_use = current_slots or previous_slots or waiter_count
        expires = updated_at - updated_at % lease + 2 * lease if in_use else self.now
        receipt, delay = (updated_at, 0) if ticket is None else (ticket, _ESTIMATED_WAIT)
        remaining = max(self.free_slots - waiter_count, 0)
        return (
            (wait, remaining, _ESTIMATED_WAIT, expires, receipt, delay),
            (updated_at, current_slots, previous_slots, self.head, self.tail, waiter_count),
            self.writes,
        )
