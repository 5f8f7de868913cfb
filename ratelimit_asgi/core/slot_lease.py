"""One request's hold on a concurrency limit: a ticket while it is queued, and then a slot."""

import asyncio
import threading
import time
from concurrent.futures import Future
from itertools import chain, repeat
from weakref import WeakSet

from ratelimit_asgi._support.background import run_in_background, run_shielded
from ratelimit_asgi._support.fork import call_after_fork
from ratelimit_asgi.algorithms import DELAY, RECEIPT, SECOND, WAIT, Outcome
from ratelimit_asgi.stores.steps import Action

from .backend import Backend
from .check import StoreTarget
from .clock import Stopwatch
from .result import CheckResult, Source
from .waiter import Waiter, wake_first_waiter

# Another process releases a slot without notifying this one, so the first waiter polls. The
# interval starts short, so that brief requests leave no slot idle, and then backs off.
_POLL_INTERVALS = tuple(0.002 * 1.05**poll_count for poll_count in range(80))
_OUTAGE_POLL_SECONDS = 0.25
_RENEWALS_PER_LEASE = 3
# Renewing an expired slot takes a new one, even if the limit is full.
_EXPIRED_GRANT: Outcome = (0, 0, 0, 0, 0, 0)


class SlotLease:
    """Renews the slot or ticket that the step at `index` of `result` obtained, until `release`."""

    def __init__(self, backend: Backend, result: CheckResult, index: int) -> None:
        self._backend = backend
        self._step, self._key = result.check.steps[index], result.keys[index]
        self._queue_key = backend, self._step.policy.id, self._key
        self._is_released = False
        self._renewal: Future[None] | None = None
        """Set while a renewal is in flight, on any thread."""
        self._renewal_time = backend.clock.get_time()
        self.duration = self._step.policy.limit.period
        """The length of the lease in microseconds."""
        self.outcome = result.outcomes[index]
        """The store's latest response to the request for a slot."""
        self.source = result.source
        """The source of `outcome`."""
        self._grants = {result.get_adjustment_target(): self.outcome}
        """The slot or ticket that each store has granted."""
        _registry.add_lease(self)

    @property
    def is_waiting(self) -> bool:
        """Whether the lease holds a ticket rather than a slot."""
        return not self.outcome[WAIT] and self.outcome[DELAY] > 0

    async def wait(self, stopwatch: Stopwatch, max_wait: float) -> None:
        """Return on a slot, on a refusal, or when `stopwatch` reaches `max_wait` seconds."""
        intervals = chain(_POLL_INTERVALS, repeat(_POLL_INTERVALS[-1]))
        while self.is_waiting and stopwatch.get_elapsed() < max_wait:
            # A ticket that expires, or is lost in an outage, is replaced by one at the back.
            with Waiter(self._queue_key, ticket := self.outcome[RECEIPT]) as waiter:
                while self.is_waiting and self.outcome[RECEIPT] == ticket:
                    if (time_left := max_wait - stopwatch.get_elapsed()) <= 0:
                        return
                    interval = next(intervals) if waiter.is_first else self._backend.clock.max_sleep
                    await waiter.sleep(min(time_left, interval))
                    if waiter.is_first:
                        await renew_overdue_leases(self._backend)
                        await run_shielded(self._renew())

    async def release(self) -> None:
        """Stop renewing, and free the slot or ticket in each store that granted one."""
        with _registry.lock:
            self._is_released = True
            _registry.discard_lease(self)
            renewal = self._renewal
        if renewal is None:
            await self._refund_grants()
        else:
            # The renewal's reply changes the receipt, so the renewal makes the refund.
            await asyncio.wrap_future(renewal)

    async def keep_alive(self) -> None:
        """Extend the slot's lease, or keep the ticket from expiring."""
        if self._renewal and self.outcome[DELAY] and self.source is Source.STORE:
            # The event loop that sent the renewal may be blocked, and unable to read the reply.
            await self._adjust("keep", self.outcome, StoreTarget.PRIMARY)
        else:
            await self._renew()

    async def _renew_if_overdue(self) -> None:
        for _ in range(2):  # A renewal in flight may have been sent before the clock jumped.
            age = self._backend.clock.get_time() - self._renewal_time
            if age > self.duration // _RENEWALS_PER_LEASE:
                renewal = self._renewal
                await (asyncio.wrap_future(renewal) if renewal else run_shielded(self._renew()))

    async def _renew(self) -> None:
        with _registry.lock:
            if self._is_released or self._renewal or self.outcome[WAIT]:
                return
            self._renewal = renewal = Future[None]()
            renewal.set_running_or_notify_cancel()  # Tasks that await it cannot cancel it.
        try:
            sent_time = self._backend.clock.get_time()
            await (self._poll_for_slot() if self.is_waiting else self._extend_grants())
            self._renewal_time = sent_time
        finally:
            with _registry.lock:
                self._renewal, is_released = None, self._is_released
            try:
                if is_released:
                    await self._refund_grants()
            finally:
                renewal.set_result(None)

    async def _poll_for_slot(self) -> None:
        # During an outage the waiter moves to the fallback store's queue, and stays there.
        target = StoreTarget.ANY if self.source is Source.STORE else StoreTarget.FALLBACK
        sent_time = time.perf_counter()
        result = await self._adjust("renew", self.outcome, target)
        [outcome] = result.outcomes
        if is_stale_grant(result, 0, time.perf_counter() - sent_time):
            await self._adjust("refund", outcome, StoreTarget.PRIMARY)
            return
        self.outcome, self.source = outcome, result.source
        if not outcome[WAIT]:
            self._grants[result.get_adjustment_target()] = outcome

    async def _extend_grants(self) -> None:
        if self._backend.failover.outage is None:
            # A slot that was granted during an outage counts in the primary store after it.
            self._grants.setdefault(StoreTarget.PRIMARY, _EXPIRED_GRANT)
        for target, grant in self._grants.copy().items():
            [outcome] = (await self._adjust("renew", grant, target)).outcomes
            if not outcome[WAIT]:
                self._grants[target] = outcome

    async def _refund_grants(self) -> None:
        with _registry.lock:
            grants, self._grants = self._grants, {}
        for target, grant in grants.items():
            if target is StoreTarget.PRIMARY and self._backend.failover.outage:
                run_in_background(self._refund_after_outage(grant))
            else:
                await self._adjust("refund", grant, target)
        wake_first_waiter(self._queue_key)

    async def _refund_after_outage(self, grant: Outcome) -> None:
        # Left to expire, the slot would stay taken for much longer than a short outage lasts.
        stopwatch, failover = Stopwatch(self._backend.clock), self._backend.failover
        while failover.outage and stopwatch.get_elapsed() < 2 * self.duration / SECOND:
            await asyncio.sleep(_OUTAGE_POLL_SECONDS)
        await self._adjust("refund", grant, StoreTarget.PRIMARY)

    async def _adjust(self, action: Action, grant: Outcome, target: StoreTarget) -> CheckResult:
        step = self._step.build_adjustment(action, grant)
        return await self._backend.run_steps([(step, self._key)], target)


def is_stale_grant(result: CheckResult, index: int, latency: float) -> bool:
    """Return whether the slot granted at `index` may have expired within `latency` seconds."""
    lease_seconds = result.check.steps[index].policy.limit.period / SECOND
    outcome = result.outcomes[index]
    return (
        latency > lease_seconds - lease_seconds / _RENEWALS_PER_LEASE
        and not (outcome[WAIT] or outcome[DELAY])
        and not result.degraded
    )


async def renew_overdue_leases(backend: Backend) -> None:
    """Renew the leases on `backend` that a manual clock has jumped past, as their holders run."""
    if backend.clock.is_manual:
        leases = [lease for lease in _registry.list_leases() if lease._backend is backend]
        for lease in sorted(leases, key=lambda lease: (lease.is_waiting, lease.outcome[RECEIPT])):
            await lease._renew_if_overdue()


class _LeaseRegistry:
    """Renews this process's leases from the background thread, even if a holder blocks its loop.

    It holds weak references, so a lease that its holder has discarded expires.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self._leases_by_duration: dict[int, WeakSet[SlotLease]] = {}

    def add_lease(self, lease: SlotLease) -> None:
        with self.lock:
            if lease.duration not in self._leases_by_duration:
                self._leases_by_duration[lease.duration] = WeakSet()
                run_in_background(self._renew_periodically(lease.duration))
            self._leases_by_duration[lease.duration].add(lease)

    def discard_lease(self, lease: SlotLease) -> None:
        with self.lock:
            if leases := self._leases_by_duration.get(lease.duration):
                leases.discard(lease)

    def list_leases(self) -> list[SlotLease]:
        with self.lock:
            return [*chain.from_iterable(self._leases_by_duration.values())]

    async def _renew_periodically(self, duration: int) -> None:
        while True:
            await asyncio.sleep(duration / SECOND / _RENEWALS_PER_LEASE)
            with self.lock:
                renewals = [lease.keep_alive() for lease in self._leases_by_duration[duration]]
            await asyncio.gather(*renewals, return_exceptions=True)


_registry = _LeaseRegistry()
call_after_fork(_registry.reset)
