"""The memory and shared stores stay within `max_keys`, and evict in order of rank."""

import gc
import tracemalloc
from itertools import pairwise

import pytest

from ratelimit_asgi import Concurrency, ConfigError, FixedWindow, Limiter, SlidingLog
from ratelimit_asgi.algorithms import SECOND, Ban
from ratelimit_asgi.stores import MemoryStore, SharedStore
from ratelimit_asgi.stores.steps import Policy, Step
from tests.support.clock import START_TIME

MAX_KEYS = 1000
FLOOD_KEY_COUNT = 5 * MAX_KEYS


@pytest.fixture(params=["memory", "shared"])
def make_store(request, tmp_path):
    if request.param == "memory":
        return MemoryStore
    return lambda **options: SharedStore(tmp_path, **options)


@pytest.fixture
def store(make_store):
    return make_store(max_keys=MAX_KEYS)


async def send_flood(limiter, key_count, limit="5/minute", start=0):
    for number in range(start, start + key_count):
        await limiter.hit(limit, key=f"flood-{number}")


async def count_admitted(limiter, limit, keys):
    return sum([(await limiter.peek(limit, key=key)).allowed for key in keys])


@pytest.mark.parametrize("max_keys", [1, 2, 130, MAX_KEYS])
async def test_size_never_exceeds_max_keys(make_store, clock, max_keys):
    store = make_store(max_keys=max_keys)
    limiter = Limiter(store, clock=clock)
    for number in range(3 * max_keys + 5):
        # One check adds three keys, and the refused second hit gives them the highest rank.
        for _ in range(2):
            await limiter.hit("1/minute; 1/hour; 1/day", key=number)
            assert len(store) <= max_keys


@pytest.mark.parametrize("flood_limit", ["5/minute", "1/minute"])
async def test_flood_does_not_evict_refused_keys(limiter, flood_limit):
    refused_keys = range(MAX_KEYS // 2)
    for key in refused_keys:
        assert [(await limiter.hit("1/hour", key=key)).allowed for _ in range(2)] == [True, False]
    await send_flood(limiter, FLOOD_KEY_COUNT, flood_limit)
    assert await count_admitted(limiter, "1/hour", refused_keys) == 0


async def test_flood_of_keys_with_capacity_does_not_evict_exhausted_keys(limiter):
    exhausted_keys = range(MAX_KEYS // 2)
    for key in exhausted_keys:
        await limiter.hit("1/hour", key=key)
    await send_flood(limiter, FLOOD_KEY_COUNT)
    assert await count_admitted(limiter, "1/hour", exhausted_keys) == 0


async def test_flood_does_not_evict_bans_or_slots(limiter):
    await limiter.hit(Ban("1 hour"), key="a")
    async with limiter.acquire(Concurrency(2), key="a"):
        await send_flood(limiter, FLOOD_KEY_COUNT, "1/minute")
        assert (await limiter.peek(Concurrency(2), key="a")).remaining == 1
    assert not (await limiter.peek(Ban("1 hour"), key="a")).allowed


async def test_expired_keys_are_evicted_before_unexpired_keys(limiter, clock):
    unexpired_keys = range(MAX_KEYS // 2)
    for key in unexpired_keys:
        await limiter.hit("5/hour", key=key)
    await send_flood(limiter, MAX_KEYS // 3)
    clock.advance(60)
    await send_flood(limiter, MAX_KEYS // 3, start=MAX_KEYS)
    decisions = [await limiter.peek("5/hour", key=key) for key in unexpired_keys]
    assert {decision.remaining for decision in decisions} == {4}


@pytest.mark.parametrize("flood_limit", ["5/minute", "1/hour"])
@pytest.mark.parametrize("max_keys", [50, MAX_KEYS])
async def test_full_store_still_limits_new_keys(make_store, clock, max_keys, flood_limit):
    limiter = Limiter(make_store(max_keys=max_keys), clock=clock)
    await send_flood(limiter, 2 * max_keys, flood_limit)
    for key in range(200):
        admissions = [(await limiter.hit("3/minute", key=key)).allowed for _ in range(4)]
        assert admissions == [True, True, True, False]


async def test_expired_keys_are_evicted_one_sample_per_check(make_store, clock):
    store = make_store()
    limiter = Limiter(store, clock=clock)
    await send_flood(limiter, 10_000, "1/second")
    sizes = [len(store)]
    clock.advance(3600)
    for _ in range(100):
        await limiter.hit("1/second", key="active")
        sizes.append(len(store))
    assert (sizes[0], sizes[-1]) == (10_000, 1)
    assert max(before - after for before, after in pairwise(sizes)) <= 128


def test_default_max_keys_holds_half_a_million_keys():
    store = MemoryStore()
    steps = (Step(Policy(FixedWindow("5/minute"), "flood", "test")),)
    for number in range(500_000):
        store.run(steps, [str(number)], START_TIME * SECOND)
    assert len(store) == 500_000


async def send_sliding_log_flood(limiter, clock, start):
    for number in range(start, start + 3 * 300):
        for _ in range(4):
            clock.advance(0.001)
            await limiter.hit(SlidingLog("9/hour"), key=number)


async def test_flood_does_not_grow_memory_store(clock):
    limiter = Limiter(MemoryStore(max_keys=300), clock=clock)
    sizes = []
    tracemalloc.start()
    try:
        for start in (0, 10_000):
            await send_sliding_log_flood(limiter, clock, start)
            gc.collect()
            # Other tests' threads and the process's bounded caches allocate too.
            store_filters = [
                tracemalloc.Filter(True, f"*/stores/{name}.py") for name in ("memory", "records")
            ]
            traces = tracemalloc.take_snapshot().filter_traces(store_filters).traces
            sizes.append(sum(trace.size for trace in traces))
    finally:
        tracemalloc.stop()
    assert 30_000 < sizes[1] < 1.15 * sizes[0]


async def test_flood_does_not_grow_shared_file(tmp_path, clock):
    limiter = Limiter(SharedStore(tmp_path, max_keys=300), clock=clock)
    sizes = []
    for start in (0, 10_000, 20_000):
        await send_sliding_log_flood(limiter, clock, start)
        sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
    assert sizes[2] < 1.3 * sizes[0]


@pytest.mark.parametrize("max_keys", [0, -1, 1.5, "many"])
def test_invalid_max_keys_raises_config_error(make_store, max_keys):
    with pytest.raises(ConfigError, match="max_keys"):
        make_store(max_keys=max_keys)
