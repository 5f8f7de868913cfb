"""Retries a refused check until it is admitted, for callers that wait rather than fail."""

import asyncio
from contextlib import ExitStack
from functools import partial

from ratelimit_asgi.algorithms import NEVER, SECOND, WAIT
from ratelimit_asgi.stores.steps import Keys

from .backend import Backend
from .check import Check
from .clock import Stopwatch
from .reservation import Reservation, open_reservation
from .result import CheckResult, Source
from .waiter import Waiter, get_first_waiter

# A reset or a refund can end a long wait early, without notifying the waiter.
_MAX_POLL_SECONDS = 1


async def wait_for_admission(
    backend: Backend, check: Check, keys: Keys, max_wait: float
) -> Reservation:
    """Return the reservation of `check` once it is admitted and has left its queues.

    Return a refused one if the wait would exceed `max_wait` seconds, or can never end.
    """
    clock, stopwatch = backend.clock, Stopwatch(backend.clock)
    # Each event loop has its own queue, so that a blocked loop delays no other.
    policy_ids = [step.policy.id for step in check.steps]
    queue_key = asyncio.get_running_loop(), backend, keys[0], *policy_ids
    is_admissible = not any(step.policy.limit.never_admits(step.cost) for step in check.steps)
    create_waiter = partial(Waiter, queue_key, cost=check.rules[0].cost)
    time_left = max_wait
    with ExitStack() as stack:
        must_queue = is_admissible and get_first_waiter(queue_key) is not None
        waiter = stack.enter_context(create_waiter()) if must_queue else None
        while True:
            if waiter and time_left and not waiter.is_first and waiter.surplus is None:
                await waiter.sleep(min(time_left, clock.max_sleep))
            else:
                # If waiters polled one at a time, the store's round trip would cap the rate.
                if waiter and waiter.surplus:
                    waiter.wake_next(waiter.surplus)
                reservation = await open_reservation(backend, check, keys)
                result = reservation.result
                wait, remaining, *_ = result.outcomes[result.get_limiting_index()]
                if waiter and result.allowed and waiter.is_first and waiter.surplus is None:
                    waiter.wake_next(remaining)
                if (
                    result.allowed
                    or wait == NEVER
                    or wait > time_left * SECOND
                    or _is_final(result)
                ):
                    break
                waiter = waiter or stack.enter_context(create_waiter())
                waiter.surplus = None
                await waiter.sleep(min(wait / SECOND, _MAX_POLL_SECONDS, clock.max_sleep))
            time_left = max(max_wait - stopwatch.get_elapsed(), 0)
    if result.delay:
        await reservation.wait(time_left)
    return reservation


def _is_final(refusal: CheckResult) -> bool:
    # A concurrency limit has its own queue, and refuses only when that is full.
    return refusal.source is Source.UNAVAILABLE or any(
        refusal.outcomes[index][WAIT] for index in refusal.check.slot_indexes
    )
