"""Times direct calls, the client transports, and the Redis server's CPU per check."""

import tempfile
from functools import partial

import httpx2
import redis
import uvloop

from benchmarks.apps import RATE, create_limiter
from benchmarks.features import ALGORITHMS
from benchmarks.harness import Workload, list_addresses, measure_workloads, print_table, time_round
from ratelimit_asgi import Limiter
from ratelimit_asgi.client import AsyncPoliteTransport, PoliteTransport
from tests.support.servers import RedisServer


async def acquire_async(limiter: Limiter, limit: object, key: str) -> None:
    """Acquire and release `limit` for `key` with `async with`."""
    async with limiter.acquire(limit, key):
        pass


async def acquire_blocking(limiter: Limiter, limit: object, key: str) -> None:
    """Acquire and release `limit` for `key` with a blocking `with`."""
    with limiter.acquire(limit, key):
        pass


async def time_calls(store: str | None, in_flight: int) -> dict[str, float]:
    """Return the microseconds per direct call on `store` (`None` for memory), by call name."""
    calls = {
        "hit": Limiter.hit,
        "peek": Limiter.peek,
        "reset": Limiter.reset,
        "async with acquire": acquire_async,
    } | ({"with acquire": acquire_blocking} if in_flight == 1 else {})
    return await measure_workloads(
        {
            name: Workload(partial(call, create_limiter(store), RATE), in_flight=in_flight)
            for name, call in calls.items()
        }
    )


async def time_transports() -> dict[str, float]:
    """Return the microseconds per request to a mock transport, by client or transport name."""
    headers = {"RateLimit": '"api";a=1000000;w=1', "X-RateLimit-Limit": "1000000"}
    mock_transport = httpx2.MockTransport(lambda request: httpx2.Response(200, headers=headers))

    async def send_blocking_request(client: httpx2.Client, url: str) -> None:
        client.get(url)

    calls = {
        "AsyncClient": httpx2.AsyncClient(transport=mock_transport).get,
        "AsyncPoliteTransport": httpx2.AsyncClient(
            transport=AsyncPoliteTransport(mock_transport)
        ).get,
        "Client": partial(send_blocking_request, httpx2.Client(transport=mock_transport)),
        "PoliteTransport": partial(
            send_blocking_request, httpx2.Client(transport=PoliteTransport(mock_transport))
        ),
    }
    return await measure_workloads(
        {name: Workload(call, ["http://bench/"]) for name, call in calls.items()}
    )


async def measure_server_cpu(server: RedisServer, limit: object, in_flight: int) -> float:
    """Return the Redis server's CPU microseconds per check, including network I/O."""
    workload = Workload(
        partial(acquire_async, create_limiter(server.url), limit), in_flight=in_flight
    )
    clients = list_addresses() * 10
    await time_round(workload, list_addresses())
    with redis.from_url(server.url) as client:
        before = client.info("cpu")
        await time_round(workload, clients)
        after = client.info("cpu")
    cpu_seconds = sum(after[field] - before[field] for field in ("used_cpu_user", "used_cpu_sys"))
    return cpu_seconds / len(clients) * 1e6


def print_report(server: RedisServer) -> None:
    """Print the tables of direct calls, transports and the CPU time of `server`."""
    with tempfile.TemporaryDirectory() as directory:
        stores = {
            "Memory": (None, 1),
            "Shared": (f"shared://{directory}", 1),
            "Redis, 1 in flight": (server.url, 1),
            "Redis, 64 in flight": (server.url, 64),
        }
        columns = {title: uvloop.run(time_calls(*store)) for title, store in stores.items()}
    print_table(
        "Microseconds for a direct call",
        ["Call", *columns],
        [[row, *(column.get(row) for column in columns.values())] for row in columns["Memory"]],
    )
    print_table(
        "Microseconds for a client's request to a mock transport",
        ["Client or transport", "Time"],
        uvloop.run(time_transports()).items(),
    )
    rows = []
    for name, rule in ALGORITHMS.items():
        unbatched, batched = (
            uvloop.run(measure_server_cpu(server, rule.limits, in_flight)) for in_flight in (1, 64)
        )
        rows.append([name, unbatched, batched, f"{round(1e6 / batched, -3):,.0f}"])
    print_table(
        "Microseconds of the Redis server's CPU for a check",
        ["Algorithm", "1 in flight", "64 in flight", "Checks a second on one shard"],
        rows,
    )
