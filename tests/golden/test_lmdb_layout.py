"""Spells out the layout of the LMDB file, which the compressed fixture does not show."""

import time

import pytest

from ratelimit_asgi import Concurrency, FixedWindow, Limiter, SlidingLog
from ratelimit_asgi.testing import ManualClock

from .storage import decode_lmdb

SECOND = 1_000_000
NOW = 1_800_057_600 * SECOND
END = NOW + 60 * SECOND


@pytest.fixture
def clock():
    return ManualClock(NOW / SECOND)


@pytest.fixture
def limiter(tmp_path, clock):
    return Limiter(f"shared://{tmp_path}", clock=clock)


def read_lmdb(directory):
    return decode_lmdb((directory / "counts-v1.lmdb").read_bytes())


async def test_first_hit_writes_reserved_keys(limiter, tmp_path):
    await limiter.hit(FixedWindow("5/minute"), "a", name="b")
    reserved, _ = read_lmdb(tmp_path)
    boot_time = int(reserved.pop("\0boot")) / SECOND
    assert boot_time == pytest.approx(time.time() - time.monotonic(), abs=60)
    assert reserved == {"\0keys": b"1", "\0hand": b"9BgO_o8pyQkey:a"}


@pytest.mark.parametrize(
    ("hit_count", "rank", "used"),
    [(1, 0, 1), (2, 1, 2), (3, 2, 2)],
    ids=["remaining", "exhausted", "refused"],
)
async def test_record_holds_expiry_rank_and_state(limiter, tmp_path, hit_count, rank, used):
    for _ in range(hit_count):
        await limiter.hit(FixedWindow("2/minute"), "a", name="b")
    _, records = read_lmdb(tmp_path)
    assert records == {"9BgO_o8pyQkey:a": (END, rank, NOW, END, used)}


async def test_held_slot_has_highest_rank(limiter, tmp_path):
    async with limiter.acquire(Concurrency(5, lease="30s"), "a", name="b"):
        _, records = read_lmdb(tmp_path)
    assert records == {"0AQlY96W8Qkey:a": (END, 2, NOW, 1, 0, NOW, NOW, 0)}


async def test_log_entry_key_is_record_key_with_index(limiter, tmp_path, clock):
    for _ in range(3):
        await limiter.hit(SlidingLog("5/minute"), "a", name="b")
        clock.advance(1)
    _, records = read_lmdb(tmp_path)
    assert records == {
        "GYZNdRN-FQkey:a": (END + 2 * SECOND, 0, 0, 2, NOW, 0, NOW + 2 * SECOND, 2, 3),
        "GYZNdRN-FQkey:a\x001": (NOW + SECOND, 1),
    }
