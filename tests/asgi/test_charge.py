"""`Charge`: settling a cost after admission, and resetting a client's counters."""

import asyncio
from typing import Annotated

import pytest
from fastapi import FastAPI
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from ratelimit_asgi import (
    Charge,
    Concurrency,
    ConfigError,
    FixedWindow,
    Quota,
    RateLimitMiddleware,
    Rule,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
    keys,
)
from tests.support.asgi import send_request
from tests.support.markers import on_all_integrations, on_integrations, on_real_stores, on_stores
from tests.support.polling import wait_until_async
from tests.support.routes import get_token_count

TOKEN_RULE = Rule("100/minute", cost=get_token_count, key=keys.everyone, name="tokens")
DAILY_LIMITS = [
    "1000/day",
    SlidingLog("1000/day"),
    SlidingWindow("1000/day"),
    FixedWindow("1000/day"),
    TokenBucket("1000/day"),
    Quota("1000/day"),
]


async def settle_charge(request):
    if "actual" in request.query_params:
        Charge.of(request).settle(int(request.query_params["actual"]))


async def get_remaining(limiter):
    return (await limiter.peek("100/minute", key=keys.everyone, name="tokens")).remaining


async def wait_until_remaining(limiter, remaining):
    async def has_expected_remaining():
        return await get_remaining(limiter) == remaining

    await wait_until_async(has_expected_remaining)


@on_stores("memory", "redis")
@on_all_integrations
async def test_settle_adjusts_only_rules_with_cost(make_route, limiter):
    route = make_route(Rule("3/minute"), TOKEN_RULE, respond=settle_charge)
    await route.send_request(tokens=50, actual=10)
    assert await get_remaining(limiter) == 90
    await route.send_request(tokens=10, actual=30)
    assert await get_remaining(limiter) == 60
    await route.send_request(tokens=60, actual=0)
    assert await get_remaining(limiter) == 60
    assert (await route.send_request()).error["message"].startswith("Limit of 3 requests")


@on_real_stores
@on_integrations("middleware")
@pytest.mark.parametrize("limit", DAILY_LIMITS, ids=str)
async def test_settle_refunds_and_charges_with_each_algorithm(make_route, limit):
    route = make_route(Rule(limit, cost=get_token_count), respond=settle_charge)
    await route.send_request(tokens=500, actual=100)
    await route.send_request(tokens=100, actual=300)
    assert (await route.send_request(tokens=1)).remaining == 599
    assert (await route.send_request(tokens=1, actual=5000)).status == 200
    assert (await route.send_request(tokens=0)).status == 429


@on_real_stores
@on_integrations("middleware")
async def test_retry_after_includes_debt_from_settlement(make_route, clock):
    route = make_route(Rule(TokenBucket("60/minute"), cost=get_token_count), respond=settle_charge)
    assert (await route.send_request(actual=90)).status == 200
    assert (await route.send_request()).headers["retry-after"] == "31"
    clock.advance(31)
    assert await route.get_statuses(2) == [200, 429]


@on_all_integrations
async def test_settlement_applies_at_end_of_response(make_route, limiter):
    async def respond(request):
        async def generate_chunks():
            Charge.of(request).settle(5)
            yield b"first"
            await route.get_event("end").wait()

        return StreamingResponse(generate_chunks())

    route = make_route(TOKEN_RULE, respond=respond)
    exchange = route.send_request(tokens=50)
    await wait_until_async(lambda: exchange.body)
    assert await get_remaining(limiter) == 50
    route.unblock("end")
    await exchange
    assert await get_remaining(limiter) == 95


@on_real_stores
@on_integrations("middleware")
@pytest.mark.parametrize("limit", DAILY_LIMITS[:2] + DAILY_LIMITS[3:], ids=str)
async def test_refund_of_expired_charge_keeps_newer_charges(make_route, clock, limit):
    route = make_route(Rule(limit, cost=get_token_count), respond=settle_charge)
    slow_exchange = await route.start_blocked_request("slow", tokens=800, actual=0)
    clock.advance(24 * 3600)
    await route.send_request(tokens=900)
    route.unblock("slow")
    await slow_exchange
    assert (await route.send_request(tokens=1)).remaining == 99


@on_stores("memory", "redis")
@pytest.mark.parametrize("interruption", ["disconnect", "cancel"])
async def test_interrupted_stream_applies_settlement(make_route, limiter, interruption):
    async def respond(request):
        async def generate_chunks():
            try:
                yield b"first"
                await asyncio.Future()
            finally:
                Charge.of(request).settle(7)

        return StreamingResponse(generate_chunks())

    exchange = make_route(TOKEN_RULE, respond=respond).send_request(tokens=50)
    await wait_until_async(lambda: exchange.body)
    if interruption == "disconnect":
        exchange.disconnect()
    else:
        exchange.task.cancel()
    await wait_until_remaining(limiter, 93)


@on_stores("memory", "redis")
async def test_endpoint_error_applies_settlement(make_route, limiter):
    async def settle_and_raise(request):
        Charge.of(request).settle(7)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await make_route(TOKEN_RULE, respond=settle_and_raise).send_request(tokens=50)
    assert await get_remaining(limiter) == 93


@on_real_stores
@on_integrations("middleware", "dependency")
@pytest.mark.parametrize("caller", ["loop", "thread"])
async def test_settle_after_response_applies_immediately(make_route, limiter, caller):
    charges = []

    async def save_charge(request):
        charges.append(Charge.of(request))

    await make_route(TOKEN_RULE, respond=save_charge).send_request(tokens=50)
    if caller == "thread":
        await asyncio.to_thread(charges[0].settle, 7)
        assert await get_remaining(limiter) == 93
    else:
        charges[0].settle(7)
        await wait_until_remaining(limiter, 93)


@on_all_integrations
async def test_background_task_applies_settlement(make_route, limiter):
    async def respond(request):
        return Response(background=BackgroundTask(lambda: Charge.of(request).settle(7)))

    await make_route(TOKEN_RULE, respond=respond).send_request(tokens=50)
    assert await get_remaining(limiter) == 93


@on_integrations("middleware")
async def test_second_settle_raises_and_keeps_first_cost(make_route, limiter):
    async def settle_twice(request):
        Charge.of(request).settle(7)
        with pytest.raises(ConfigError, match=r"already settled at 7.*once"):
            Charge.of(request).settle(8)

    route = make_route(TOKEN_RULE, respond=settle_twice)
    assert (await route.send_request(tokens=50)).status == 200
    assert await get_remaining(limiter) == 93


@on_real_stores
@on_integrations("middleware")
async def test_concurrent_settlements_accumulate(make_route, limiter):
    route = make_route(TOKEN_RULE, respond=settle_charge)
    await asyncio.gather(*[route.send_request(tokens=5, actual=cost) for cost in range(10)])
    assert await get_remaining(limiter) == 100 - 45


@on_real_stores
@on_integrations("middleware")
async def test_rules_sharing_counter_settle_once(make_route, limiter):
    await make_route(TOKEN_RULE, TOKEN_RULE, respond=settle_charge).send_request(
        tokens=50, actual=20
    )
    assert await get_remaining(limiter) == 80


async def test_settle_on_disabled_limiter_changes_nothing(make_route, limiter):
    route = make_route(TOKEN_RULE, respond=settle_charge)
    limiter.enabled = False
    assert (await route.send_request(actual=50)).status == 200
    limiter.enabled = True
    assert await get_remaining(limiter) == 100


async def reset_counters(request):
    if "clear" in request.query_params:
        Charge.of(request).reset()


@on_real_stores
async def test_reset_clears_only_requesting_clients_counters(make_route):
    route = make_route(Rule("2/minute; 3/hour"), respond=reset_counters)
    await route.get_statuses(2, peer="192.0.2.2")
    await route.send_request()
    await route.send_request(clear=1)
    assert await route.get_statuses(3) == [200, 200, 429]
    assert (await route.send_request(peer="192.0.2.2")).status == 429


@on_real_stores
@on_integrations("middleware")
async def test_reset_keeps_slots_of_other_requests(make_route):
    route = make_route(Rule(["9/minute", Concurrency(2)]), respond=reset_counters)
    await route.start_blocked_request("a")
    await route.send_request(clear=1)
    await route.start_blocked_request("b")
    assert (await route.send_request()).status == 429


@on_stores("memory", "redis")
@on_integrations("dependency", "dependency+middleware")
async def test_dependency_value_is_charge(limiter, integration):
    app = FastAPI()
    if integration.has_middleware:
        app.add_middleware(RateLimitMiddleware, limiter=limiter)

    @app.post("/")
    def sync_endpoint(charge: Annotated[Charge, limiter.depends(Rule("5/minute"), TOKEN_RULE)]):
        charge.settle(7)
        return [part.remaining for part in charge.decision.parts]

    assert (await send_request(app, "/", "POST", query={"tokens": 50})).body == b"[4,50]"
    assert await get_remaining(limiter) == 93
