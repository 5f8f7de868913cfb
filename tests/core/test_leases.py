"""Slot leases on the system clock: across processes, during renewal and during an outage."""

import asyncio
import subprocess
import sys
import time
from contextlib import ExitStack
from uuid import uuid4

import pytest
from starlette.responses import StreamingResponse

from ratelimit_asgi import Concurrency, Limiter, Outage, RateLimitExceeded, Recovery, Rule, keys
from ratelimit_asgi.algorithms import DELAY
from ratelimit_asgi.stores import MemoryStore
from tests.core.slot_worker import SLOT_LIMIT
from tests.support.markers import on_stores
from tests.support.polling import wait_until_async
from tests.support.routes import count_waiters
from tests.support.servers import ROOT

SHORT_LEASE = "600 ms"
LEASE_EXPIRY_SECONDS = 1.3
"""More than twice `SHORT_LEASE`, after which a slot that is not renewed has expired."""


async def count_free_slots(limiter, limit):
    return (await limiter.peek(limit, key=keys.everyone, name="slot")).remaining


async def wait_for_free_slot_count(limiter, limit, expected_count):
    async def has_expected_count():
        return await count_free_slots(limiter, limit) == expected_count

    await wait_until_async(has_expected_count)


async def acquire_and_release(limiter, limit, **options):
    async with limiter.acquire(limit, name="slot", **options) as decision:
        return decision


@pytest.fixture(params=[pytest.param("shared", marks=pytest.mark.server), "redis"])
def limiter_and_worker_factory(request, tmp_path):
    """A limiter, and a function that starts a `slot_worker` process on the same counters."""
    is_redis, prefix = request.param == "redis", uuid4().hex
    url = request.getfixturevalue("redis_server").url if is_redis else f"shared://{tmp_path}/counts"
    with ExitStack() as stack:

        def start_worker():
            command = [sys.executable, "-m", "tests.core.slot_worker", url, prefix]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            worker = stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))
            stack.callback(worker.kill)
            return worker

        yield Limiter(url, prefix=prefix, timeout=10), start_worker


async def wait_for_worker_slot(worker):
    assert await asyncio.to_thread(worker.stdout.readline) == b"acquired\n"


async def wait_for_queue_length(limiter, waiter_count):
    # This limit shares its counter with `SLOT_LIMIT`, and refuses at `waiter_count` waiters.
    probe_limit = Concurrency(1, queue=waiter_count, lease="1 second")

    async def is_queue_full():
        return not (await limiter.peek(probe_limit, key=keys.everyone, name="slot")).allowed

    await wait_until_async(is_queue_full, timeout=60)


async def test_processes_share_one_fifo_queue(limiter_and_worker_factory):
    limiter, start_worker = limiter_and_worker_factory
    async with limiter.acquire(SLOT_LIMIT, name="slot"):
        worker = start_worker()
        await wait_for_queue_length(limiter, 1)
        last_waiter = asyncio.create_task(acquire_and_release(limiter, SLOT_LIMIT))
        await wait_for_queue_length(limiter, 2)
        with pytest.raises(RateLimitExceeded):
            await acquire_and_release(limiter, SLOT_LIMIT)
    await wait_for_worker_slot(worker)
    assert not last_waiter.done()
    worker.stdin.close()
    assert (await last_waiter).delay > 0


async def test_leases_of_killed_holder_and_killed_waiter_expire(limiter_and_worker_factory):
    limiter, start_worker = limiter_and_worker_factory
    holder = start_worker()
    await wait_for_worker_slot(holder)
    waiter = start_worker()
    await wait_for_queue_length(limiter, 1)
    last_waiter = asyncio.create_task(acquire_and_release(limiter, SLOT_LIMIT))
    await wait_for_queue_length(limiter, 2)
    waiter.kill()
    holder.kill()
    assert (await asyncio.wait_for(last_waiter, 20)).allowed


@on_stores("shared", "redis")
async def test_leases_are_renewed_while_event_loop_is_blocked(make_limiter, make_custom_route):
    async def generate_chunks():
        yield b"first"
        await route.get_event("end").wait()

    async def respond(request):
        return StreamingResponse(generate_chunks())

    rule = Rule(Concurrency(1, queue=2, lease=SHORT_LEASE))
    route = make_custom_route(make_limiter(clock=None), "middleware", rule, respond=respond)
    route.unblock("a")
    exchanges = [await route.start_blocked_request("a")]
    exchanges += [await route.start_queued_request(name) for name in "bc"]
    time.sleep(LEASE_EXPIRY_SECONDS)
    assert (await route.send_request()).status == 429
    assert route.entered_names == ["a"]
    route.unblock("b", "c", "end")
    await asyncio.gather(*exchanges)
    assert route.entered_names == list("abc")


class LoopBlockingStore(MemoryStore):
    """Blocks the test's event loop once, after it executes a step and before it replies.

    The step is the first with `action` that grants a slot or, if `grants_slot` is false, a ticket.
    `before_reply` is called when the loop has been blocked for `LEASE_EXPIRY_SECONDS`.
    """

    def __init__(self, action, grants_slot, before_reply=lambda: None):
        super().__init__()
        self.has_blocked = False
        self._trigger = action, grants_slot
        self._before_reply = before_reply
        self._loop = asyncio.get_running_loop()

    async def run(self, steps, keys, now):
        [outcome] = super().run(steps, keys, now)
        is_trigger = (steps[0].action, not outcome[DELAY]) == self._trigger
        if is_trigger and not self.has_blocked and asyncio.get_running_loop() is self._loop:
            time.sleep(LEASE_EXPIRY_SECONDS)
            self.has_blocked = True
            self._before_reply()
        return [outcome]


@pytest.mark.parametrize(("grants_slot", "expected_order"), [(False, "aabb"), (True, "bbaa")])
async def test_loop_blocked_during_poll_keeps_ticket_but_discards_stale_slot(
    grants_slot, expected_order
):
    store, limit = LoopBlockingStore("renew", grants_slot), Concurrency(1, 2, lease=SHORT_LEASE)
    limiter, entries_and_exits = Limiter(store, timeout=10), []

    async def run_job(name):
        async with limiter.acquire(limit, name="slot"):
            entries_and_exits.append(name)
            await asyncio.sleep(0.05)
            entries_and_exits.append(name)

    async with limiter.acquire(limit, name="slot"):
        tasks = [asyncio.create_task(run_job(name)) for name in "ab"]
        await wait_until_async(lambda: count_waiters() == 2 if grants_slot else store.has_blocked)
    await asyncio.gather(*tasks)
    assert ("".join(entries_and_exits), store.has_blocked) == (expected_order, True)


async def test_slot_that_expires_before_reply_is_read_is_not_used():
    limit = Concurrency(1, lease=SHORT_LEASE)
    with ExitStack() as other_holder:

        def acquire_expired_slot():
            other_holder.enter_context(limiter.acquire(limit, name="slot", max_wait=0))

        limiter = Limiter(LoopBlockingStore("take", True, acquire_expired_slot), timeout=10)
        with pytest.raises(RateLimitExceeded):
            await acquire_and_release(limiter, limit, max_wait=0)
        assert await count_free_slots(limiter, limit) == 0


class OutageController:
    """A `limiter` on the Redis `server`, which is suspended to cause an outage."""

    def __init__(self, server):
        self.limiter = Limiter(server.url, timeout=1)
        self.limiter.observe(lambda event: self._event_types.append(type(event)))
        self._server = server
        self._event_types = []

    async def start_outage(self):
        self._server.suspend()
        await self.limiter.hit("1/second", key="probe")
        assert Outage in self._event_types

    async def end_outage(self):
        async def is_using_redis():
            return not (await self.limiter.peek("1/second", key="probe")).degraded

        self._server.resume()
        await wait_until_async(lambda: Recovery in self._event_types)
        await wait_until_async(is_using_redis)


async def test_slot_released_during_outage_is_free_after_recovery(redis_process):
    controller, limit = OutageController(redis_process), Concurrency(1, queue=1, lease="1 hour")
    async with controller.limiter.acquire(limit, name="slot"):
        await controller.start_outage()
    await controller.end_outage()
    assert not (await acquire_and_release(controller.limiter, limit, max_wait=10)).degraded


async def test_slot_acquired_during_outage_is_enforced_and_later_counted_in_redis(redis_process):
    controller, limit = OutageController(redis_process), Concurrency(1, lease="1 second")
    limiter = controller.limiter
    await controller.start_outage()
    async with limiter.acquire(limit, name="slot") as decision:
        assert decision.degraded
        with pytest.raises(RateLimitExceeded):
            await acquire_and_release(limiter, limit)
        await controller.end_outage()
        await wait_for_free_slot_count(limiter, limit, 0)


async def test_renewal_restores_slot_after_redis_restarts_empty(redis_process):
    limit = Concurrency(2, lease="1 second")
    async with Limiter(redis_process.url, timeout=1).acquire(limit, name="slot"):
        redis_process.kill()
        redis_process.start()
        await wait_for_free_slot_count(Limiter(redis_process.url, timeout=10), limit, 1)


@pytest.mark.parametrize(
    ("on_outage", "expected_status"), [("local", 200), ("allow", 200), ("refuse", 503)]
)
async def test_queued_request_follows_outage_policy(
    redis_process, make_custom_route, on_outage, expected_status
):
    limiter = Limiter(redis_process.url, timeout=10, on_outage=on_outage)
    route = make_custom_route(limiter, "middleware", Rule(Concurrency(1, queue=1)))
    holder, waiter = await route.start_blocked_request("a"), await route.start_queued_request("b")
    route.unblock("b")
    redis_process.kill()
    assert (await waiter).status == expected_status
    route.unblock("a")
    assert ((await holder).status, count_waiters()) == (200, 0)


async def test_waiters_are_served_in_ticket_order_when_replies_are_reordered():
    reply_released = asyncio.Event()

    class ReorderingStore(MemoryStore):
        delays_next_reply = False

        async def run(self, steps, keys, now):
            outcomes = super().run(steps, keys, now)
            if self.delays_next_reply:
                self.delays_next_reply = False
                await reply_released.wait()
            return outcomes

    limiter = Limiter(store := ReorderingStore(), timeout=10)
    limit = Concurrency(1, queue=2, lease="1 hour")
    async with limiter.acquire(limit, name="slot"):
        store.delays_next_reply = True
        tasks = [asyncio.create_task(acquire_and_release(limiter, limit)) for _ in range(2)]
        await wait_until_async(count_waiters)
        reply_released.set()
        await wait_until_async(lambda: count_waiters() == 2)
    assert await asyncio.wait_for(anext(asyncio.as_completed(tasks)), 5) is tasks[0]
    await tasks[1]


async def test_release_during_lease_renewal_frees_slot():
    class SlowRenewalStore(MemoryStore):
        is_renewing = False

        async def run(self, steps, keys, now):
            outcomes = super().run(steps, keys, now)
            if steps[0].action == "renew":
                self.is_renewing = True
                await asyncio.sleep(0.1)
            return outcomes

    store, limit = SlowRenewalStore(), Concurrency(1, lease=SHORT_LEASE)
    limiter = Limiter(store, timeout=10)
    async with limiter.acquire(limit, name="slot"):
        await wait_until_async(lambda: store.is_renewing)
    assert await count_free_slots(limiter, limit) == 1
