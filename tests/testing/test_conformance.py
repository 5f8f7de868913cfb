"""`check_store`, and the examples of a custom store and a custom algorithm."""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import nullcontext

import pytest

from examples.own_algorithm import Cooldown
from examples.own_store import SQLiteStore
from ratelimit_asgi import ConfigError, Limiter
from ratelimit_asgi.stores import RedisStore, Store, run_pass
from ratelimit_asgi.testing import check_store
from tests.support.markers import on_all_stores


class DictStore(Store):
    """A minimal correct store. Each broken store below overrides one behaviour."""

    def __init__(self):
        self.records, self.entries, self.lock = {}, {}, threading.Lock()

    def run(self, steps, keys, now):
        with self.lock:
            return run_pass(self, steps, keys, self.get_time() if now is None else now)

    def get_time(self):
        return time.time_ns() // 1000

    def get(self, key):
        return self.records.get(key)

    def put(self, key, record, expires):
        self.records[key] = record

    def get_entry(self, key, index):
        return self.entries.get(key, {}).get(index)

    def put_entry(self, key, index, entry):
        self.entries.setdefault(key, {})[index] = entry

    def clear_entries(self, key):
        self.entries.pop(key, None)


class AsyncStore(DictStore):
    async def run(self, steps, keys, now):
        await asyncio.sleep(0)
        return super().run(steps, keys, now)


class UnlockedStore(DictStore):
    def __init__(self):
        super().__init__()
        self.lock = nullcontext()


class PerStepStore(DictStore):
    def run(self, steps, keys, now):
        run = super().run
        return [run((step,), [key], now)[0] for step, key in zip(steps, keys, strict=True)]


class CaseInsensitiveStore(DictStore):
    def run(self, steps, keys, now):
        return super().run(steps, [key.lower() for key in keys], now)


class KeyTruncatingStore(DictStore):
    def run(self, steps, keys, now):
        return super().run(steps, [key[:128] for key in keys], now)


class OwnClockStore(DictStore):
    def run(self, steps, keys, now):
        return super().run(steps, keys, None)


class SecondsClockStore(DictStore):
    def get_time(self):
        return int(time.time())


class EntryRetainingStore(DictStore):
    def put_entry(self, key, index, entry):
        if entry is not None:
            super().put_entry(key, index, entry)


class SnapshotDroppingStore(DictStore):
    async def read(self, namespace):
        return []


@on_all_stores
async def test_builtin_store_passes_check_store(store):
    await check_store(store)


@pytest.mark.parametrize("store_type", [DictStore, AsyncStore])
async def test_minimal_store_passes_check_store(store_type):
    await check_store(store_type())


@pytest.mark.parametrize(
    ("store_type", "expected_message"),
    [
        (UnlockedStore, "each must be atomic"),
        (PerStepStore, "but the memory store returned"),
        (CaseInsensitiveStore, "but the memory store returned"),
        (KeyTruncatingStore, "but the memory store returned"),
        (OwnClockStore, "but the memory store returned"),
        (EntryRetainingStore, "but the memory store returned"),
        (SecondsClockStore, "use Unix microseconds"),
        (SnapshotDroppingStore, "latest snapshot"),
    ],
)
async def test_broken_store_fails_check_store(store_type, expected_message):
    with pytest.raises(AssertionError, match=f"{store_type.__name__} .*{expected_message}"):
        await check_store(store_type())


def test_check_store_runs_without_pytest_or_redis():
    code = """if True:
        import asyncio, sys
        sys.modules["pytest"] = sys.modules["hypothesis"] = sys.modules["redis"] = None
        from ratelimit_asgi.stores import MemoryStore
        from ratelimit_asgi.testing import check_store
        asyncio.run(check_store(MemoryStore()))
    """
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


async def test_example_store_passes_check_store(tmp_path):
    await check_store(SQLiteStore(tmp_path / "limits.db"))


async def test_limiters_on_example_store_share_counters(tmp_path):
    first, second = (Limiter(SQLiteStore(tmp_path / "limits.db")) for _ in range(2))
    decisions = [await limiter.hit("2/minute", key="a") for limiter in (first, second, first)]
    assert [decision.allowed for decision in decisions] == [True, True, False]


@on_all_stores
async def test_example_algorithm_resets_after_idle_period(limiter, clock):
    limit = Cooldown("2/minute")
    await limiter.hit(limit, key="a")
    clock.advance(50)
    assert (await limiter.hit(limit, key="a")).remaining == 0
    clock.advance(20)
    assert (await limiter.hit(limit, key="a")).retry_after == 40
    clock.advance(40)
    assert (await limiter.hit(limit, key="a")).remaining == 1


async def test_example_algorithm_matches_its_lua_implementation(redis_server):
    await check_store(RedisStore.from_url(redis_server.url), Cooldown("5/minute"))


async def test_divergent_lua_implementation_fails_check_store(redis_server):
    class OffByOne(Cooldown):
        lua = Cooldown.lua.replace("used + cost > amount", "used + cost >= amount")

    with pytest.raises(AssertionError, match="5/minute cooldown"):
        await check_store(RedisStore.from_url(redis_server.url), OffByOne("5/minute"))


async def test_algorithm_without_lua_raises_on_redis(redis_server):
    class PythonOnly(Cooldown):
        lua = None

    with pytest.raises(ConfigError, match="PythonOnly has no Lua implementation"):
        await Limiter(redis_server.url).hit(PythonOnly("5/minute"), key="a")
