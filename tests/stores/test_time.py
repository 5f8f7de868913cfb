"""Expiry, clocks and threads."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE
from uuid import uuid4

import pytest

from ratelimit_asgi import FixedWindow, Limiter, TokenBucket
from tests.support.markers import on_all_stores


@on_all_stores
async def test_hits_do_not_extend_fixed_window(limiter, clock):
    for _ in range(30):
        assert (await limiter.hit(FixedWindow("5/minute"), key="a")).allowed
        clock.advance(20)


@on_all_stores
async def test_empty_bucket_does_not_expire_before_it_refills(limiter, clock):
    bucket = TokenBucket("1/second", burst=10)
    await limiter.hit(bucket, key="a", cost=10)
    clock.advance(3)
    assert sum([(await limiter.hit(bucket, key="a")).allowed for _ in range(10)]) == 3


@on_all_stores
def test_concurrent_threads_admit_exactly_the_limit(limiter):
    barrier = threading.Barrier(8)

    async def send_burst():
        barrier.wait()
        return await asyncio.gather(*[limiter.hit("10/minute", key="a") for _ in range(7)])

    with ThreadPoolExecutor(8) as executor:
        bursts = list(executor.map(lambda _: asyncio.run(send_burst()), range(8)))
    assert sum(decision.allowed for burst in bursts for decision in burst) == 10


@pytest.mark.parametrize("url", ["memory://", "shared://{}"])
async def test_setting_wall_clock_back_does_not_change_limits(url, tmp_path, monkeypatch):
    limiter = Limiter(url.format(tmp_path))
    start_time = time.monotonic()
    await limiter.hit("2/minute", key="a")
    seconds, nanoseconds = time.time, time.time_ns
    monkeypatch.setattr(time, "time", lambda: seconds() - 3600)
    monkeypatch.setattr(time, "time_ns", lambda: nanoseconds() - 3600 * 10**9)
    second, third = [await limiter.hit("2/minute", key="a") for _ in range(2)]
    assert (second.allowed, third.allowed) == (True, False)
    assert 60 - (time.monotonic() - start_time) <= third.retry_after <= 60


LAGGING_CLOCK_SCRIPT = """
import asyncio, sys, time
seconds, nanoseconds = time.time, time.time_ns
time.time, time.time_ns = lambda: seconds() - 30, lambda: nanoseconds() - 30 * 10**9
from ratelimit_asgi import Limiter, TokenBucket
limiter = Limiter(sys.argv[1], prefix=sys.argv[2], timeout=10)
for _ in sys.stdin:
    print(int(asyncio.run(limiter.hit(TokenBucket("4/minute"), key="a")).allowed), flush=True)
"""


@pytest.mark.parametrize("store_name", ["redis", "shared"])
async def test_process_with_lagging_clock_gets_no_extra_capacity(store_name, request, tmp_path):
    is_redis = store_name == "redis"
    url = request.getfixturevalue("redis_server").url if is_redis else f"shared://{tmp_path}"
    prefix = uuid4().hex
    limiter = Limiter(url, prefix=prefix, timeout=10)
    await limiter.peek("1/minute", key="a")
    command = [sys.executable, "-c", LAGGING_CLOCK_SCRIPT, url, prefix]
    admitted_count = 0
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        for _ in range(6):
            print(file=process.stdin, flush=True)
            admitted_count += int(process.stdout.readline())
            admitted_count += (await limiter.hit(TokenBucket("4/minute"), key="a")).allowed
    assert admitted_count == 4
