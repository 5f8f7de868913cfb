"""`Limiter.acquire` in tasks, threads, endpoints and WebSockets."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import Depends, FastAPI, WebSocket
from starlette.testclient import TestClient, WebSocketDenialResponse
from starlette.websockets import WebSocketDisconnect

from ratelimit_asgi import (
    Concurrency,
    LeakyBucket,
    Limiter,
    Quota,
    RateLimitExceeded,
    RateLimitMiddleware,
    Rule,
    keys,
)
from ratelimit_asgi.stores import MemoryStore
from tests.support.asgi import send_request
from tests.support.markers import on_all_integrations, on_all_stores, on_real_stores, on_stores
from tests.support.polling import wait_until, wait_until_async
from tests.support.routes import count_waiters

# `acquire` has one code path for a synchronous store, and one for an asynchronous store.
pytestmark = on_stores("memory", "redis")


class JobRunner:
    """Starts tasks that each call `limiter.acquire` once, and records their admission order."""

    def __init__(self, limiter):
        self.limiter = limiter
        self.admitted_labels = []
        self.tasks = []

    async def start_job(self, label, limit, **options):
        """Start a task, and return it once it has finished or is queued."""

        async def run_job():
            async with self.limiter.acquire(limit, name="jobs", **options):
                self.admitted_labels.append(label)

        waiter_count, task = count_waiters(), asyncio.create_task(run_job())
        self.tasks.append(task)
        await wait_until_async(lambda: task.done() or count_waiters() > waiter_count)
        return task

    async def start_jobs(self, labels, limit, **options):
        """Start one job for each label, in order, and return the tasks."""
        return [await self.start_job(label, limit, **options) for label in labels]


@pytest.fixture
async def runner(limiter):
    yield (job_runner := JobRunner(limiter))
    for task in job_runner.tasks:
        task.cancel()
    await asyncio.gather(*job_runner.tasks, return_exceptions=True)


@on_all_stores
async def test_waiters_are_admitted_in_order_as_capacity_returns(runner, clock):
    await runner.start_jobs("abcde", "2/hour")
    assert runner.admitted_labels == list("ab")
    clock.advance(3600)
    await wait_until_async(lambda: len(runner.admitted_labels) == 4)
    assert (runner.admitted_labels, count_waiters()) == (list("abcd"), 1)
    clock.advance(3600)
    await wait_until_async(lambda: not count_waiters())
    assert runner.admitted_labels == list("abcde")


async def test_low_cost_waiter_does_not_starve_high_cost_waiter(runner, clock):
    for label, cost in [("first", 5), ("large", 8), ("small", 1)]:
        last_task = await runner.start_job(label, "10/hour", cost=cost)
    assert runner.admitted_labels == ["first"]
    clock.advance(3600)
    await last_task
    assert runner.admitted_labels == ["first", "large", "small"]


@on_stores("memory")
async def test_waiters_within_remaining_capacity_poll_concurrently(runner, clock):
    barrier = asyncio.Barrier(19)

    class BarrierStore(MemoryStore):
        """After the first waiter's admission, replies only once 19 checks are in flight."""

        async def run(self, steps, keys, now):
            if len(runner.admitted_labels) == 2:
                await barrier.wait()
            return super().run(steps, keys, now)

    runner.limiter = Limiter(BarrierStore(), clock=clock, timeout=10)
    await runner.start_job("first", "40/hour", cost=40)
    tasks = await runner.start_jobs(range(25), "40/hour", cost=2)
    clock.advance(3600)
    await asyncio.wait_for(asyncio.gather(*tasks[:20]), 5)
    assert (set(runner.admitted_labels), count_waiters()) == ({"first", *range(20)}, 5)


@on_all_stores
async def test_concurrently_polling_waiters_keep_fifo_order(runner, clock):
    await runner.start_job("first", "30/hour", cost=30)
    tasks = await runner.start_jobs(range(30), "30/hour")
    clock.advance(3600)
    await asyncio.gather(*tasks)
    assert runner.admitted_labels == ["first", *range(30)]


async def test_each_key_has_separate_queue(runner):
    for key in "aab":
        await runner.start_job(key, "1/hour", key=key)
    assert runner.admitted_labels == list("ab")


async def test_wait_longer_than_max_wait_raises_immediately(limiter):
    async with limiter.acquire(Quota("1/day")) as decision:
        assert (decision.allowed, decision.remaining) == (True, 0)
    with pytest.raises(RateLimitExceeded, match="1 request per day") as raised:
        async with limiter.acquire(Quota("1/day"), max_wait=3600):
            pytest.fail("acquire() was admitted")
    decision = raised.value.decision
    assert (decision.type, decision.retry_after) == ("quota_exceeded", 24 * 3600)


async def test_cost_above_capacity_raises_without_queueing(runner):
    await runner.start_jobs("ab", "1/hour")
    with pytest.raises(RateLimitExceeded) as raised:
        await asyncio.wait_for(await runner.start_job("c", "1/hour", cost=2), 5)
    assert raised.value.decision.retry_after is None


async def test_max_wait_includes_time_behind_other_waiters(runner, clock):
    await runner.start_jobs("ab", "1/hour")
    last_task = await runner.start_job("c", "1/hour", max_wait=600)
    clock.advance(600)
    with pytest.raises(RateLimitExceeded):
        await last_task


async def test_cancelling_first_waiter_promotes_next_waiter(runner, clock):
    _, cancelled_task, last_task = await runner.start_jobs("abc", "1/hour")
    cancelled_task.cancel()
    clock.advance(3600)
    await last_task
    assert runner.admitted_labels == list("ac")


@on_stores("memory")
async def test_reset_admits_waiter_on_system_clock(make_limiter):
    runner = JobRunner(make_limiter(clock=None))
    _, waiting_task = await runner.start_jobs("ab", "1/day")
    await runner.limiter.reset("1/day", key=keys.everyone, name="jobs")
    await asyncio.wait_for(waiting_task, 10)
    assert runner.admitted_labels == list("ab")


@on_all_stores
async def test_leaky_bucket_delays_acquire_and_refunds_delay_above_max_wait(limiter, clock):
    bucket = LeakyBucket("1/hour", queue=5)

    async def acquire_and_get_delay(**options):
        async with limiter.acquire(bucket, **options) as decision:
            return decision.delay

    async def is_queued():
        return (await limiter.peek(bucket, key=keys.everyone)).remaining == 4

    assert await acquire_and_get_delay() == 0
    with pytest.raises(RateLimitExceeded) as raised:
        await acquire_and_get_delay(max_wait=600)
    assert raised.value.decision.retry_after == 3000
    delayed_task = asyncio.create_task(acquire_and_get_delay())
    await wait_until_async(is_queued)
    assert not delayed_task.done()
    await wait_until_async(lambda: clock.advance(600) or delayed_task.done())
    assert await delayed_task == 3600


@on_all_stores
async def test_reused_acquire_context_acts_as_semaphore(limiter):
    limit = Concurrency(2, queue=20)
    semaphore, active_jobs, active_counts = limiter.acquire(limit), set(), []

    async def run_job(index):
        async with semaphore:
            active_jobs.add(index)
            await wait_until_async(lambda: active_counts or len(active_jobs) == 2)
            active_counts.append(len(active_jobs))
            active_jobs.remove(index)
            if index % 2:
                raise ZeroDivisionError

    await asyncio.gather(*map(run_job, range(12)), return_exceptions=True)
    assert (len(active_counts), max(active_counts)) == (12, 2)
    assert (await limiter.peek(limit, key=keys.everyone)).remaining == 2


async def test_acquire_raises_when_queue_is_full(limiter):
    async with limiter.acquire(Concurrency(1)):
        with pytest.raises(RateLimitExceeded) as raised:
            async with limiter.acquire(Concurrency(1)):
                pytest.fail("acquire() was admitted")
    assert raised.value.decision.type == "concurrency_exceeded"


async def test_context_entered_while_disabled_releases_no_slot(limiter):
    semaphore = limiter.acquire(Concurrency(1))
    async with semaphore:
        limiter.enabled = False
        async with semaphore:
            limiter.enabled = True
        assert (await limiter.peek(Concurrency(1), key=keys.everyone)).remaining == 0


@on_real_stores
def test_synchronous_acquire_blocks_thread_until_capacity_returns(limiter, clock):
    def get_admission_time():
        with limiter.acquire("2/hour"):
            return clock()

    start_time = clock()
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(get_admission_time) for _ in range(3)]
        wait_until(lambda: count_waiters() == 1 and sum(future.done() for future in futures) == 2)
        clock.advance(3600)
    assert sorted(future.result() - start_time for future in futures) == [0, 0, 3600]


@on_all_stores
def test_threads_and_event_loops_share_slots(limiter):
    limit, mutex = Concurrency(1, queue=20), threading.Lock()

    def run_sync_job():
        with limiter.acquire(limit):
            assert mutex.acquire(blocking=False)
            time.sleep(0.001)
            mutex.release()

    async def run_async_job():
        async with limiter.acquire(limit):
            assert mutex.acquire(blocking=False)
            await asyncio.sleep(0.001)
            mutex.release()

    with ThreadPoolExecutor(6) as pool:
        jobs = [lambda: asyncio.run(run_async_job()), run_sync_job] * 6
        for future in [pool.submit(job) for job in jobs]:
            future.result()


async def test_synchronous_acquire_does_not_wait_for_waiter_on_blocked_loop(runner, limiter, clock):
    tasks = await runner.start_jobs("abc", "2/hour")
    clock.advance(3600)
    with limiter.acquire("2/hour", name="jobs", max_wait=None) as decision:
        assert decision.allowed
    await tasks[-1]


@on_stores("memory")
@on_all_integrations
async def test_refused_acquire_in_limited_endpoint_responds_429(make_route, limiter):
    async def acquire_without_waiting(request):
        async with limiter.acquire("1/minute", max_wait=0):
            pass

    route = make_route(Rule("9/minute"), Rule(Concurrency(1)), respond=acquire_without_waiting)
    await route.send_request()
    for _ in range(2):
        refused = await route.send_request()
        assert (refused.status, refused.headers["retry-after"], refused.remaining) == (429, "60", 0)
        assert refused.error["message"].startswith("Limit of 1 request per minute reached.")
        assert len(refused.headers.getlist("ratelimit")) == 1


@pytest.mark.parametrize("path", ["/sync", "/dependency"])
async def test_refused_acquire_in_app_without_rules_responds_429(limiter, path):
    app = FastAPI()

    @app.post("/sync")
    def acquire_in_endpoint():
        with limiter.acquire("1/minute", max_wait=0):
            return "ok"

    async def acquire_in_dependency():
        async with limiter.acquire("1/minute", max_wait=0):
            yield

    app.post("/dependency", dependencies=[Depends(acquire_in_dependency)])(lambda: "ok")
    assert (await send_request(app, path, "POST")).status == 200
    assert (await send_request(app, path, "POST")).error["retryAfter"] == 60


@on_stores("memory")
@pytest.mark.parametrize("has_middleware", [False, True])
def test_refused_acquire_in_websocket_is_429_before_accept_and_1013_after(limiter, has_middleware):
    app = FastAPI()
    if has_middleware:
        app.add_middleware(RateLimitMiddleware, limiter=limiter)

    @app.websocket("/")
    async def echo_messages(websocket: WebSocket):
        async with limiter.acquire("2/minute", max_wait=0):
            await websocket.accept()
        async for text in websocket.iter_text():
            async with limiter.acquire("2/minute", max_wait=0):
                await websocket.send_text(text)

    with TestClient(app) as client:
        with client.websocket_connect("/") as websocket:
            websocket.send_text("one")
            assert websocket.receive_text() == "one"
            websocket.send_text("two")
            with pytest.raises(WebSocketDisconnect) as closed:
                websocket.receive_text()
        with pytest.raises(WebSocketDenialResponse) as denied, client.websocket_connect("/"):
            pytest.fail("the handshake was accepted")
    assert closed.value.code == 1013
    assert closed.value.reason.endswith("Try again in 60 seconds.")
    assert (denied.value.status_code, denied.value.json()["error"]["retryAfter"]) == (429, 60)
