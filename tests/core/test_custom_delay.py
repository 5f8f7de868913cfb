"""A user-defined algorithm whose outcome has a `delay`."""

import asyncio

from ratelimit_asgi import Rule
from ratelimit_asgi.algorithms import Algorithm
from tests.support.markers import on_all_integrations
from tests.support.polling import wait_until_async


class FixedDelay(Algorithm):
    """Admits every hit after a delay of one period. It overrides only the required members."""

    kind = "fixed-delay"

    def take(self, state, now, cost, entry):
        return (0, self.amount, 0, now, now, self.period), (), None

    def refund(self, state, now, cost, entry, receipt):
        return self.take(state, now, 0, entry)


async def assert_completes_after_one_hour(task, clock):
    """Assert that `task` is pending after 59 minutes on `clock`, and completes after 60."""
    completed_tasks, _ = await asyncio.wait([task], timeout=0.02)
    assert not completed_tasks
    clock.advance(3540)
    completed_tasks, _ = await asyncio.wait([task], timeout=0.1)
    assert not completed_tasks
    clock.advance(60)
    await wait_until_async(task.done, timeout=5)


@on_all_integrations
async def test_delay_postpones_endpoint(make_route, clock):
    route = make_route(Rule(FixedDelay("1/hour")))
    exchange = route.send_request()
    await assert_completes_after_one_hour(exchange.task, clock)
    assert (exchange.status, route.entered_names) == (200, [None])


async def test_delay_postpones_acquire(limiter, clock):
    async def acquire_and_get_delay():
        async with limiter.acquire(FixedDelay("1/hour")) as decision:
            return decision.delay

    task = asyncio.create_task(acquire_and_get_delay())
    await assert_completes_after_one_hour(task, clock)
    assert await task == 3600
