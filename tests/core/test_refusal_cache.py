"""The local cache of Redis's refusals, and what invalidates it."""

import asyncio
from itertools import batched

import pytest

from ratelimit_asgi import Concurrency, RateLimitExceeded, RateLimitMiddleware, Rule, keys
from tests.support.asgi import get_repeated_statuses, minimal_app, send_request
from tests.support.markers import on_stores

pytestmark = on_stores("redis")


@pytest.fixture
def private_limiter(make_instance, redis_process, clock):
    """A limiter that is the only user of its Redis, so that the command statistics are exact."""
    return make_instance(redis_process.url, clock=clock, timeout=10).limiter


def count_script_calls(redis_admin):
    return redis_admin.info("commandstats")["cmdstat_evalsha"]["calls"]


async def test_repeated_refusals_call_redis_once_per_second(private_limiter, clock, redis_admin):
    await private_limiter.hit("1/minute", key="a")
    redis_admin.config_resetstat()
    for tick in range(300):
        assert (await private_limiter.hit("1/minute", key="a")).retry_after == (6000 - tick) / 100
        clock.advance(0.01)
    assert count_script_calls(redis_admin) == 3


async def test_cached_refusal_expires_exactly_at_retry_time(private_limiter, clock):
    for _ in range(2):
        await private_limiter.hit("1/200ms", key="a")
    clock.advance(0.199999)
    assert not (await private_limiter.hit("1/200ms", key="a")).allowed
    clock.advance(0.000001)
    assert (await private_limiter.hit("1/200ms", key="a")).allowed


async def test_reset_invalidates_cached_refusal(limiter):
    for _ in range(2):
        await limiter.hit("1/minute", key="a")
    await limiter.reset("1/minute", key="a")
    assert (await limiter.hit("1/minute", key="a")).allowed


async def test_lower_cost_hit_is_admitted_and_invalidates_cached_refusal(limiter):
    await limiter.hit("5/minute", key="a", cost=3)
    assert (await limiter.hit("5/minute", key="a", cost=3)).remaining == 2
    assert (await limiter.hit("5/minute", key="a")).allowed
    assert (await limiter.hit("5/minute", key="a", cost=3)).remaining == 1


async def test_slot_released_by_another_limiter_is_available_immediately(limiter, make_limiter):
    other_limiter = make_limiter()
    async with other_limiter.acquire(Concurrency(1)):
        with pytest.raises(RateLimitExceeded):
            await limiter.acquire(Concurrency(1)).__aenter__()
    async with limiter.acquire(Concurrency(1)):
        assert not (await other_limiter.peek(Concurrency(1), key=keys.everyone)).allowed


async def test_refusal_of_refundable_check_is_not_cached(private_limiter, redis_admin):
    rule = Rule("1/minute", count_if=lambda status: status == 200)
    app = RateLimitMiddleware(minimal_app, limiter=private_limiter, rules=[rule])
    assert await get_repeated_statuses(app, 5) == [200, 429, 429, 429, 429]
    assert count_script_calls(redis_admin) == 5


async def test_cache_size_is_bounded(limiter):
    for client_ids in batched(range(12_000), 1000, strict=True):
        await asyncio.gather(*[limiter.hit("0/minute", key=key) for key in client_ids])
        assert 0 < len(limiter.engine._backend.failover._refusals) <= 10_000


async def test_concurrent_refusals_that_start_ban_leave_it_cached(private_limiter, redis_admin):
    rule = Rule("1/minute", ban="1 hour")
    app = RateLimitMiddleware(minimal_app, rule, limiter=private_limiter)
    await asyncio.gather(*[get_repeated_statuses(app, 1) for _ in range(5)])
    redis_admin.config_resetstat()
    responses = [await send_request(app) for _ in range(50)]
    assert {response.headers["retry-after"] for response in responses} == {"3600"}
    assert count_script_calls(redis_admin) == 1
