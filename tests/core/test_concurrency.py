"""`Concurrency` slots and their queue, within one process."""

import asyncio
import gc

import pytest
from fastapi import BackgroundTasks, FastAPI
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from ratelimit_asgi import Concurrency, Decided, LeakyBucket, RateLimitMiddleware, Rule, keys
from tests.support.asgi import send_request
from tests.support.markers import (
    on_all_integrations,
    on_fastapi_integrations,
    on_integration_store_pairs,
    on_integrations,
    on_real_stores,
    on_response_aware_store_pairs,
    on_stores,
)
from tests.support.polling import wait_until_async
from tests.support.routes import count_waiters, get_user

# All integrations share the queueing code. Tests of the request lifecycle override these markers.
pytestmark = [on_real_stores, on_integrations("middleware")]


def build_slot_rule(*arguments, **options):
    return Rule(Concurrency(*arguments, **options), key=keys.everyone, name="slots")


async def count_free_slots(limiter, amount=1):
    return (await limiter.peek(Concurrency(amount), key=keys.everyone, name="slots")).remaining


@on_integration_store_pairs
async def test_each_key_has_separate_slots(make_route):
    route = make_route(Rule(Concurrency(2), key=get_user))
    first_request = await route.start_blocked_request("a", user="a")
    await route.start_blocked_request("b", user="a")
    refused = await route.send_request(user="a")
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert refused.error["type"] == "concurrency_exceeded"
    assert (await route.send_request(user="b")).status == 200
    route.unblock("a")
    await first_request
    assert await route.get_statuses(2, user="a") == [200, 200]


@on_integration_store_pairs
async def test_queue_is_bounded_and_fifo(make_route):
    route = make_route(build_slot_rule(1, queue=3))
    exchanges = [await route.start_blocked_request("a")]
    exchanges += [await route.start_queued_request(name) for name in "bcd"]
    assert (await route.send_request()).status == 429
    route.unblock(*"abcd")
    assert [exchange.status for exchange in await asyncio.gather(*exchanges)] == [200] * 4
    assert route.entered_names == list("abcd")


async def test_new_request_queues_behind_waiter_of_another_limiter(
    make_route, make_limiter, make_custom_route, integration
):
    route = make_route(build_slot_rule(1, queue=2))
    other_route = make_custom_route(make_limiter(), integration, build_slot_rule(1, queue=2))
    first_request = await route.start_blocked_request("a")
    await other_route.start_queued_request("b")
    route.unblock("a")
    await first_request
    await route.start_queued_request("c")
    await wait_until_async(lambda: other_route.entered_names == ["b"])
    assert route.entered_names == ["a"]


@on_integration_store_pairs
async def test_waiter_is_refused_and_refunded_at_max_wait(make_route, limiter, clock):
    decisions = []
    limiter.observe(lambda event: isinstance(event, Decided) and decisions.append(event.decision))
    daily_rule = Rule("9/day", key=keys.everyone, name="day")
    route = make_route(build_slot_rule(1, queue=1, max_wait=600), daily_rule)
    await route.start_blocked_request("a")
    waiter = await route.start_queued_request("b")
    clock.advance(600)
    assert (await waiter).error["type"] == "concurrency_exceeded"
    assert [decision.allowed for decision in decisions] == [True, False]
    assert (await limiter.peek("9/day", key=keys.everyone, name="day")).remaining == 8
    await route.start_queued_request("c")


async def test_max_wait_elapses_while_manual_clock_is_stopped(make_route):
    route = make_route(build_slot_rule(1, queue=1, max_wait=0.05))
    await route.start_blocked_request("a")
    assert await route.get_statuses(2) == [429, 429]


async def test_advancing_manual_clock_keeps_slots_and_queue_positions(make_route, clock):
    route = make_route(build_slot_rule(1, queue=2, max_wait=7200))
    exchanges = [await route.start_blocked_request("a")]
    exchanges += [await route.start_queued_request(name) for name in "bc"]
    clock.advance(3600)
    assert (await route.send_request()).status == 429
    assert route.entered_names == ["a"]
    route.unblock(*"abc")
    await asyncio.gather(*exchanges)
    assert route.entered_names == list("abc")


async def test_slot_and_rate_limit_are_charged_atomically(make_route, limiter):
    route = make_route(build_slot_rule(1), Rule("2/minute"))
    first_request = await route.start_blocked_request("a")
    assert await route.get_statuses(3) == [429] * 3
    route.unblock("a")
    await first_request
    assert await route.get_statuses(2) == [200, 429]
    assert await count_free_slots(limiter) == 1


async def test_two_rules_on_one_counter_acquire_and_release_one_slot(make_route, limiter):
    route = make_route(build_slot_rule(3), build_slot_rule(3))
    await route.start_blocked_request("a")
    await route.send_request()
    assert await count_free_slots(limiter, 3) == 2


async def test_request_waits_for_slot_in_each_limit(make_route, limiter):
    route = make_route(Rule(Concurrency(1, queue=5), key=get_user), build_slot_rule(2, queue=5))
    exchanges = [
        await route.start_blocked_request("a1", user="a"),
        await route.start_blocked_request("b1", user="b"),
        await route.start_queued_request("a2", user="a"),
        await route.start_queued_request("c1", user="c"),
    ]
    route.unblock("a1")
    await wait_until_async(lambda: "a2" in route.entered_names)
    assert "c1" not in route.entered_names
    route.unblock("b1", "a2", "c1")
    assert [exchange.status for exchange in await asyncio.gather(*exchanges)] == [200] * 4
    assert await count_free_slots(limiter, 2) == 2


async def test_reset_keeps_slot_of_running_request(make_route, limiter):
    route = make_route(build_slot_rule(1))
    running_request = await route.start_blocked_request("a")
    await limiter.reset(Concurrency(1), keys.everyone, "slots")
    assert await count_free_slots(limiter) == 0
    assert (await route.send_request()).status == 429
    route.unblock("a")
    await running_request
    assert await count_free_slots(limiter) == 1


async def test_reset_of_mixed_limits_clears_only_rate_counter(limiter):
    limits = [Concurrency(1), "5/minute"]
    async with limiter.acquire(limits, key="a", name="mixed"):
        await limiter.reset(limits, "a", "mixed")
        decision = await limiter.peek(limits, "a", "mixed")
    assert [part.remaining for part in decision.parts] == [0, 5]


@on_integration_store_pairs
async def test_endpoint_exception_releases_slot(make_route, limiter):
    async def raise_error(request):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await make_route(build_slot_rule(1), respond=raise_error).send_request()
    assert await count_free_slots(limiter) == 1


@on_integration_store_pairs
@pytest.mark.parametrize("termination", ["completion", "error", "disconnect", "cancellation"])
async def test_streaming_response_holds_slot_until_it_ends(make_route, limiter, termination):
    async def generate_chunks():
        yield b"first"
        await route.get_event("end").wait()
        if termination == "error":
            raise ZeroDivisionError

    async def respond(request):
        return StreamingResponse(generate_chunks())

    route = make_route(build_slot_rule(1), respond=respond)
    exchange = route.send_request()
    await wait_until_async(lambda: exchange.body)
    assert await count_free_slots(limiter) == 0
    match termination:
        case "disconnect":
            exchange.disconnect()
        case "cancellation":
            exchange.task.cancel()
        case _:
            route.unblock("end")
    await asyncio.gather(exchange.task, return_exceptions=True)
    assert await count_free_slots(limiter) == 1


@on_integration_store_pairs
async def test_disconnected_waiter_is_refunded_and_never_reaches_endpoint(make_route):
    route = make_route(build_slot_rule(1, queue=2), Rule("3/minute"))
    running_request = await route.start_blocked_request("a")
    disconnected_waiter, second_waiter = [await route.start_queued_request(name) for name in "bc"]
    disconnected_waiter.disconnect()
    await disconnected_waiter
    third_waiter = await route.start_queued_request("d")
    route.unblock(*"acd")
    await asyncio.gather(running_request, second_waiter, third_waiter)
    assert route.entered_names == list("acd")


# An asynchronous store adds suspension points to each integration.
@on_stores("memory", "redis")
@on_all_integrations
@pytest.mark.parametrize("is_queued", [False, True])
async def test_cancellation_at_any_await_leaks_no_slot_or_waiter(make_route, limiter, is_queued):
    route = make_route(build_slot_rule(1, queue=50))
    for iteration_count in range(16):
        holder_name = f"holder {iteration_count}"
        holder = is_queued and await route.start_blocked_request(holder_name)
        exchange = route.send_request()
        for iteration in range(iteration_count):
            if iteration == iteration_count // 2:
                route.unblock(holder_name)
            await asyncio.sleep(0)
        route.unblock(holder_name)
        while not exchange.task.done():
            exchange.task.cancel()
            await asyncio.sleep(0)
        if holder:
            await holder
        await wait_until_async(lambda: count_free_slots(limiter), timeout=5)
    assert count_waiters() == 0


@on_response_aware_store_pairs
async def test_slot_is_released_before_response_background_task(make_route, limiter):
    free_slot_counts = []

    async def record_free_slots():
        free_slot_counts.append(await count_free_slots(limiter))

    async def respond(request):
        return Response(background=BackgroundTask(record_free_slots))

    await make_route(build_slot_rule(1), respond=respond).send_request()
    assert free_slot_counts == [1]


@on_stores("memory", "redis")
@on_fastapi_integrations
async def test_slot_is_released_before_fastapi_background_tasks(limiter, integration):
    app, free_slot_counts = FastAPI(), []

    async def record_free_slots():
        free_slot_counts.append(await count_free_slots(limiter))

    def endpoint(tasks: BackgroundTasks):
        tasks.add_task(record_free_slots)

    if integration.kind == "dependency":
        app.post("/", dependencies=[limiter.depends(build_slot_rule(1))])(endpoint)
    else:
        app.post("/")(limiter.limit(build_slot_rule(1))(endpoint))
    if integration.has_middleware:
        app.add_middleware(RateLimitMiddleware, limiter=limiter)
    await send_request(app, "/", "POST")
    assert free_slot_counts == [1]


@on_stores("memory", "redis")
@on_all_integrations
async def test_request_sent_right_after_previous_response_gets_slot(make_route):
    route = make_route(build_slot_rule(1))
    for _ in range(10):
        exchange = route.send_request()
        await exchange.response_complete.wait()
        assert exchange.status == 200


@on_stores("memory")
@on_all_integrations
async def test_queued_request_body_has_bounded_buffer_and_arrives_intact(make_route):
    async def echo_body(request):
        return Response(await request.body())

    route = make_route(build_slot_rule(1, queue=1), respond=echo_body)
    chunks = [bytes([index]) * 2**16 for index in range(48)]
    await route.start_blocked_request("a")
    upload = await route.start_queued_request("b", body=chunks)
    await asyncio.sleep(0.01)
    assert 0 < upload.received_chunk_count <= 16
    route.unblock("a", "b")
    assert (await upload).body == b"".join(chunks)


async def test_burst_never_exceeds_slot_count(make_route, limiter):
    active_count = max_active_count = 0

    async def track_concurrency(request):
        nonlocal active_count, max_active_count
        active_count += 1
        max_active_count = max(max_active_count, active_count)
        await route.get_event("queue full").wait()
        await asyncio.sleep(0)
        active_count -= 1

    route = make_route(build_slot_rule(3, queue=27), respond=track_concurrency)
    exchanges = [route.send_request() for _ in range(40)]
    await wait_until_async(lambda: sum(exchange.task.done() for exchange in exchanges) == 10)
    route.unblock("queue full")
    assert [exchange.status for exchange in await asyncio.gather(*exchanges)].count(200) == 30
    assert (max_active_count, await count_free_slots(limiter, 3)) == (3, 3)


async def test_waiter_timeout_does_not_duplicate_leaky_bucket_position(make_route, limiter, clock):
    bucket = LeakyBucket("1/hour", queue=9)
    bucket_rule = Rule(bucket, key=keys.everyone, name="bucket")
    route = make_route(build_slot_rule(1, queue=2, max_wait=60), bucket_rule)
    await route.start_blocked_request("a")
    waiter = await route.start_queued_request("b")
    assert (await limiter.hit(bucket, key=keys.everyone, name="bucket")).delay == 7200
    clock.advance(60)
    assert (await waiter).status == 429
    assert (await limiter.hit(bucket, key=keys.everyone, name="bucket")).delay == 10800 - 60


@on_stores("memory", "redis")
async def test_slot_of_garbage_collected_context_expires(limiter, clock):
    await limiter.acquire(Concurrency(1), name="slots").__aenter__()
    gc.collect()
    clock.advance(20)
    async with limiter.acquire(Concurrency(1), name="slots") as decision:
        assert decision.allowed
