"""A decided check that is not finished: it may wait, hold slots, and be refunded or settled."""

import asyncio
import math
import time
from collections.abc import Collection, Iterable
from functools import partial

from ratelimit_asgi._support.background import run_shielded, start_task
from ratelimit_asgi.algorithms import DELAY, SECOND, Outcome
from ratelimit_asgi.stores.steps import Keys, Step, StepMode

from .backend import Backend
from .check import Check, StoreTarget
from .clock import Stopwatch
from .result import CheckResult, Source, wait_for_result
from .slot_lease import SlotLease, is_stale_grant, renew_overdue_leases


class Reservation:
    """Tracks the charges and slots of `result` on `backend`. A refused result has none.

    `latency` is the seconds that the store took to decide.
    """

    def __init__(self, backend: Backend, result: CheckResult, latency: float = 0) -> None:
        self.result = result
        """The check's current result. A wait that times out replaces it with a refusal."""
        self.latency = latency
        self._backend = backend
        self._target = result.get_adjustment_target()
        self._leases: dict[int, SlotLease] = {}
        self._charges: dict[int, list[int]] = {}
        """Maps each step with an unadjusted charge to all the steps that share its counter."""
        if not result.allowed:
            return
        # Rules with one name and key share a counter, which holds the last step's charge.
        indexes_by_counter: dict[tuple[str, str], list[int]] = {}
        for index, step in enumerate(result.check.steps):
            if step.was_charged(result.outcomes[index]):
                counter = step.policy.id, result.keys[index]
                indexes_by_counter.setdefault(counter, []).append(index)
        for indexes in indexes_by_counter.values():
            if indexes[-1] in result.check.slot_indexes:
                self._leases |= dict.fromkeys(indexes, SlotLease(backend, result, indexes[-1]))
            else:
                self._charges[indexes[-1]] = indexes

    async def wait(self, max_wait: float = math.inf) -> None:
        """Wait in the check's queues. After `max_wait` seconds, cancel it and refuse."""
        stopwatch, outcomes = Stopwatch(self._backend.clock), self.result.outcomes
        delays = {
            index: outcomes[index][DELAY]
            for index in self.result.check.enforced_indexes
            if index not in self._leases
        }
        if refusals := {
            index: _replace_wait(outcomes[index], delay - int(max_wait * SECOND))
            for index, delay in delays.items()
            if delay > max_wait * SECOND
        }:
            self.result = self.result.replace_outcomes(refusals)
            await run_shielded(self.cancel(is_last_in_queue=True))
            return
        try:
            await self._wait_for_slots(stopwatch, max_wait)
            if self.result.allowed:
                delay_seconds = max(delays.values(), default=0) / SECOND
                while (time_left := delay_seconds - stopwatch.get_elapsed()) > 0:
                    await asyncio.sleep(min(time_left, self._backend.clock.max_sleep))
                return
        except BaseException:
            await run_shielded(self.cancel())
            raise
        await run_shielded(self.cancel())

    async def cancel(self, is_last_in_queue: bool = False) -> None:
        """Refund the charges and release the slots, for a request that will not be served.

        A position in a delaying limit's queue is refunded only if `is_last_in_queue`, because one
        in the middle would be assigned twice.
        """
        await self.refund(
            {
                index
                for index, step in enumerate(self.result.check.steps)
                if is_last_in_queue or not step.policy.limit.delays_hits
            }
        )
        await self.release()

    async def release(self) -> None:
        """Release the concurrency slots."""
        while self._leases:
            _, lease = self._leases.popitem()
            await lease.release()

    async def refund(self, indexes: Collection[int]) -> None:
        """Refund the steps at `indexes`, less what other steps on the same counter still cost."""
        steps, refunds = self.result.check.steps, {}
        for index in self._charges.keys() & indexes:
            costs = [
                steps[other].cost for other in self._charges.pop(index) if other not in indexes
            ]
            if units := steps[index].cost - max(costs, default=0):
                refunds[index] = self._build_refund(index, units)
        await self._adjust(refunds, self._target)

    async def settle(self, actual_cost: int) -> None:
        """Correct the charge of each rule that sets a cost to `actual_cost` units, once."""
        check, refunds, debts = self.result.check, {}, {}
        for index, step in enumerate(check.steps):
            if check.rules[index].metered and index in self._charges:
                del self._charges[index]
                if actual_cost > step.cost:
                    debts[index] = Step(step.policy, actual_cost - step.cost, StepMode.FORCE)
                elif actual_cost < step.cost:
                    refunds[index] = self._build_refund(index, step.cost - actual_cost)
        await self._adjust(refunds, self._target)
        # Unlike a refund, a debt is valid in a fallback store that never saw the charge.
        is_primary = self._target is StoreTarget.PRIMARY
        await self._adjust(debts, StoreTarget.ANY if is_primary else self._target)

    async def reset(self, indexes: Iterable[int]) -> None:
        """Clear the counters of the steps at `indexes`, even if they were refunded. Bans stay."""
        result, counters = self.result, []
        for index in indexes:
            if index not in result.check.bans:
                self._charges.pop(index, None)
                counters.append((result.check.steps[index].policy, result.keys[index]))
        await self._backend.reset_counters(counters)

    async def _wait_for_slots(self, stopwatch: Stopwatch, max_wait: float) -> None:
        check = self.result.check
        for index, lease in self._leases.copy().items():
            is_queued = self.result.outcomes[index][DELAY] and index in check.enforced_indexes
            if is_queued and self.result.allowed:
                await lease.wait(stopwatch, min(check.steps[index].policy.limit.max_wait, max_wait))
                # A ticket's delay estimates the wait, so it becomes the wait after a timeout.
                wait, remaining, refill, expires, _, delay = lease.outcome
                now, elapsed = self._backend.clock.get_time(), int(stopwatch.get_elapsed() * SECOND)
                self.result = self.result.replace_outcomes(
                    {index: (wait or delay, remaining, refill, expires, now, elapsed)},
                    None if lease.source is Source.STORE else lease.source,
                )

    def _build_refund(self, index: int, units: int) -> Step:
        step = self.result.check.steps[index]
        return step.build_adjustment("refund", self.result.outcomes[index], units)

    async def _adjust(self, steps: dict[int, Step], target: StoreTarget) -> None:
        if steps:
            keyed_steps = [(step, self.result.keys[index]) for index, step in steps.items()]
            await self._backend.run_steps(keyed_steps, target)


async def open_reservation(
    backend: Backend, check: Check, keys: Keys, may_retry: bool = True
) -> Reservation:
    """Decide `check` for `keys`, in such a way that a cancelled caller leaks no charge or slot.

    If `may_retry` and a slot's reply arrives too late to trust, decide once more.
    """
    if check.slot_indexes:
        await renew_overdue_leases(backend)
    start_time = time.perf_counter()
    result = backend.ban_trigger.run_check(check, keys)
    if not isinstance(result, CheckResult):
        task = start_task(wait_for_result(result))
        try:
            result = await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(partial(_cancel_orphaned_check, backend))
            raise
    reservation = Reservation(backend, result, time.perf_counter() - start_time)
    if may_retry and result.allowed:
        for index in check.slot_indexes:
            if is_stale_grant(result, index, reservation.latency):
                await run_shielded(reservation.cancel())
                return await open_reservation(backend, check, keys, may_retry=False)
    return reservation


def _cancel_orphaned_check(backend: Backend, task: asyncio.Task[CheckResult]) -> None:
    if not task.cancelled():
        start_task(Reservation(backend, task.result()).cancel())


def _replace_wait(outcome: Outcome, wait: int) -> Outcome:
    _, remaining, refill, expires, receipt, delay = outcome
    return wait, remaining, refill, expires, receipt, delay
