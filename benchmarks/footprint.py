"""Measures the memory per client, and a store's size under a flood of new clients."""

import gc
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import redis
import uvloop
from fastapi import FastAPI

from benchmarks.apps import build_middleware_app, create_limiter
from benchmarks.harness import (
    build_request_workload,
    format_address,
    list_addresses,
    print_table,
    run_lifespans,
    time_round,
)
from benchmarks.peer_apps import PEERS, SLOWAPI
from ratelimit_asgi import Rule, keys
from ratelimit_asgi.stores import MemoryStore, SharedStore, Store
from ratelimit_asgi.stores.eviction import MAX_KEYS
from tests.support.servers import RedisServer

CLIENT_COUNT = 100_000
LIMIT = "100/hour"


async def measure_bytes_per_client(app: FastAPI) -> float:
    """Return the heap bytes that `app` retains for each client with one request."""
    async with run_lifespans([app]):
        await time_round(build_request_workload(app), ["12.0.0.1"] * 50)
        tracemalloc.start()
        await time_round(build_request_workload(app), list_addresses(CLIENT_COUNT))
        gc.collect()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return size / CLIENT_COUNT


async def measure_redis_bytes_per_client(server: RedisServer) -> float:
    """Return the bytes that `server` uses for each client with one request."""
    app = build_middleware_app(create_limiter(server.url), Rule(LIMIT))
    with redis.from_url(server.url) as client:
        before = client.info("memory")["used_memory"]
        await time_round(build_request_workload(app, in_flight=64), list_addresses(CLIENT_COUNT))
        return (client.info("memory")["used_memory"] - before) / CLIENT_COUNT


async def measure_flood(store: Store, get_size: Callable[[], int]) -> list[object]:
    """Fill `store` with ten times `MAX_KEYS` clients, and return the cells of its table row.

    `get_size` returns the store's size in bytes.
    """
    limiter = create_limiter(store)
    while (await limiter.hit(LIMIT, "refused")).allowed:
        pass
    sizes, max_hit_seconds = [], 0.0
    for index in range(1, 10 * MAX_KEYS + 1):
        key = keys.ip.of(format_address(index))
        start_time = time.thread_time()
        await limiter.hit(LIMIT, key)
        max_hit_seconds = max(max_hit_seconds, time.thread_time() - start_time)
        if index in (2 * MAX_KEYS, 5 * MAX_KEYS, 10 * MAX_KEYS):
            sizes.append(get_size() / 2**20)
    return [
        *sizes,
        max_hit_seconds * 1000,
        "no" if (await limiter.hit(LIMIT, "refused")).allowed else "yes",
    ]


def print_report(server: RedisServer) -> None:
    """Print the flood table and the table of bytes per client."""
    # The flood runs first, so that the process's RSS includes no other measurement.
    print_flood_report()
    print_client_report(server)


def print_client_report(server: RedisServer) -> None:
    """Print the bytes per client, for this library and the peers."""
    apps = {"ours, in memory": build_middleware_app(create_limiter(None), Rule(LIMIT))}
    for name in SLOWAPI, "asgi-ratelimit", "traffik, middleware":
        apps[name] = PEERS[name].build(None, 100, "hour")
    rows = [[name, uvloop.run(measure_bytes_per_client(app))] for name, app in apps.items()]
    rows.append(["ours, in Redis", uvloop.run(measure_redis_bytes_per_client(server))])
    print_table(
        f"Bytes for each of {CLIENT_COUNT:,} clients with one hit", ["Limiter", "Bytes"], rows
    )


def print_flood_report() -> None:
    """Print the size of each local store during a flood of new clients."""
    process = psutil.Process()
    with tempfile.TemporaryDirectory() as directory:
        memory = uvloop.run(measure_flood(MemoryStore(), lambda: process.memory_info().rss))
        shared = uvloop.run(
            measure_flood(SharedStore(directory), partial(_get_directory_size, Path(directory)))
        )
    print_table(
        f"A flood of new clients, in multiples of max_keys ({MAX_KEYS:,})",
        ["Store", "MiB at 2", "at 5", "at 10", "Slowest hit (ms)", "Refused key retained"],
        [["Memory (the whole process)", *memory], ["Shared (its files)", *shared]],
    )


def _get_directory_size(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.iterdir())
