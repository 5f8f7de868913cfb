"""Failover and recovery, with a user-defined store in this process."""

import asyncio
import time

import pytest

from ratelimit_asgi import FixedWindow
from ratelimit_asgi.core.check import ResolvedRule, build_check
from ratelimit_asgi.core.result import Source, wait_for_result
from ratelimit_asgi.stores import MemoryStore, Store, StoreError
from ratelimit_asgi.stores.steps import Policy
from tests.support.polling import wait_until_async

POLICY = Policy(FixedWindow("1/hour"), "api", "test")
CHECK = build_check([ResolvedRule((POLICY,))])
KEY = "key:a"


class FaultyStore(Store):
    """An async store that sleeps for `latency` seconds, and then raises `error` unless `None`."""

    def __init__(self):
        self.latency = 0
        self.error = None
        self._memory_store = MemoryStore()

    async def run(self, steps, keys, now):
        await asyncio.sleep(self.latency)
        if self.error:
            raise self.error
        return self._memory_store.run(steps, keys, now)


@pytest.fixture
def store():
    return FaultyStore()


async def run_check(instance):
    """Run `CHECK` on the engine of `instance`, and return the result's `source` and `allowed`."""
    result = await wait_for_result(instance.limiter.engine.run_check(CHECK, [KEY]))
    return result.source, result.allowed


async def test_timeout_applies_to_custom_store_but_not_to_blocked_loop(make_instance, store):
    instance, store.latency = make_instance(store), 0.01
    asyncio.get_running_loop().call_soon(time.sleep, 0.4)
    assert not (await instance.limiter.hit("5/minute", key="a")).degraded
    store.latency = 60
    assert (await instance.limiter.hit("5/minute", key="a")).degraded
    store.latency = 0
    await wait_until_async(lambda: instance.has_recovered)
    assert (await instance.limiter.hit("5/minute", key="a")).remaining == 3


async def test_unexpected_store_exception_ends_outage_and_propagates(make_instance, store):
    instance, store.error = make_instance(store), StoreError("connection refused")
    assert (await instance.limiter.hit("5/minute", key="a")).degraded
    store.error = ZeroDivisionError()
    await wait_until_async(lambda: instance.has_recovered)
    with pytest.raises(ZeroDivisionError):
        await instance.limiter.hit("5/minute", key="a")


async def test_source_is_cache_only_for_refusal_repeated_within_ttl(make_instance, store, clock):
    instance = make_instance(store, clock=clock, timeout=10)
    assert await run_check(instance) == (Source.STORE, True)
    assert await run_check(instance) == (Source.STORE, False)
    assert await run_check(instance) == (Source.CACHE, False)
    clock.advance(1)
    assert await run_check(instance) == (Source.STORE, False)


@pytest.mark.parametrize(
    ("on_outage", "expected_results"),
    [
        ("local", [(Source.FALLBACK, True), (Source.FALLBACK, False), (Source.FALLBACK, False)]),
        ("allow", [(Source.FALLBACK, True)] * 3),
        ("refuse", [(Source.UNAVAILABLE, False)] * 3),
    ],
)
async def test_source_during_outage_follows_outage_policy(
    make_instance, store, clock, on_outage, expected_results
):
    instance = make_instance(store, clock=clock, timeout=10, on_outage=on_outage)
    store.error = StoreError("connection refused")
    assert [await run_check(instance) for _ in range(3)] == expected_results


async def test_reset_usage_also_clears_fallback_counter(make_instance, store, clock):
    instance = make_instance(store, clock=clock, timeout=10)
    engine = instance.limiter.engine
    assert await run_check(instance) == (Source.STORE, True)
    store.error = StoreError("connection refused")
    assert await run_check(instance) == (Source.FALLBACK, True)
    assert await run_check(instance) == (Source.FALLBACK, False)
    store.error = None
    await wait_until_async(lambda: instance.has_recovered)

    [usage] = await engine.read_usage([POLICY], [KEY])
    assert await engine.reset_usage([usage]) == [usage]

    assert await run_check(instance) == (Source.STORE, True)
    store.error = StoreError("connection refused")
    assert await run_check(instance) == (Source.FALLBACK, True)
