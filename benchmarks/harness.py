"""Times workloads in short, shuffled rounds, so that machine noise affects them equally."""

import asyncio
import random
import statistics
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Scope

from benchmarks.apps import build_app

ROUND_COUNT = 32
ROUND_SIZE = 256
CLIENT_COUNT = 2048

type Call = Callable[[Any], Awaitable[object]]


def format_address(index: int) -> str:
    """Return the IPv4 address of the client with `index`."""
    return f"11.{index >> 16}.{index >> 8 & 255}.{index & 255}"


def list_addresses(count: int = CLIENT_COUNT) -> list[str]:
    """Return `count` distinct client addresses."""
    return [format_address(index) for index in range(count)]


@dataclass
class Workload:
    """A `call` to time, once per address in `clients`, with `in_flight` concurrent calls."""

    call: Call
    clients: list[str] = field(default_factory=list_addresses)
    in_flight: int = 1
    build_argument: Callable[[str], object] = str
    """Builds the argument of `call` from a client's address, before timing starts."""


async def measure_workloads[K: Hashable](workloads: Mapping[K, Workload]) -> dict[K, float]:
    """Return the microseconds per call in each workload's median round, at the best machine speed.

    A shared machine's speed varies by 50% within seconds. A baseline app is therefore timed
    between rounds, and each round is normalized by the baseline times before and after it.
    """
    client_cycles = {name: cycle(workload.clients) for name, workload in workloads.items()}
    rounds: dict[K, list[float]] = {name: [] for name in workloads}
    for name, workload in workloads.items():
        await time_round(
            workload, islice(client_cycles[name], min(len(workload.clients), CLIENT_COUNT))
        )
    time_baseline = partial(
        time_round, build_request_workload(build_app()), list_addresses(ROUND_SIZE // 4)
    )
    baseline_times = [await time_baseline()]
    for _ in range(ROUND_COUNT):
        for name in random.sample(list(workloads), len(workloads)):
            size = max(ROUND_SIZE, 2 * workloads[name].in_flight)
            round_time = await time_round(workloads[name], islice(client_cycles[name], size))
            await time_baseline()  # Warm-up: the round evicted the baseline from the CPU caches.
            baseline_times.append(await time_baseline())
            rounds[name].append(round_time / statistics.mean(baseline_times[-2:]))
    best_baseline_time = statistics.quantiles(baseline_times, n=10)[0]
    return {name: statistics.median(times) * best_baseline_time for name, times in rounds.items()}


async def time_round(workload: Workload, clients: Iterable[str]) -> float:
    """Call `workload` once for each of `clients`, and return the microseconds per call."""
    pending = deque(map(workload.build_argument, clients))

    async def run_worker() -> None:
        # A server releases each scope after its request, so the round must not retain them.
        while pending:
            await workload.call(pending.popleft())

    call_count, start_time = len(pending), time.perf_counter()
    await asyncio.gather(*[run_worker() for _ in range(workload.in_flight)])
    return (time.perf_counter() - start_time) / call_count * 1e6


def build_scope(client: str, path: str = "/items/7", forwarded_for: str | None = None) -> Scope:
    """Return the ASGI scope of a GET request for `path` from the address `client`."""
    headers = [(b"host", b"bench"), (b"accept", b"*/*"), (b"user-agent", b"bench")]
    if forwarded_for:
        headers.append((b"x-forwarded-for", forwarded_for.encode()))
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": "GET",
        "scheme": "http",
        "path": path,
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": b"",
        "headers": headers,
        "client": (client, 50000),
        "server": ("bench", 80),
        "state": {},
    }


def build_request_workload(
    app: ASGIApp, expected_status: int | None = 200, **options: Any
) -> Workload:
    """Return a workload that calls `app` in process. `options` are those of `Workload`.

    A status other than `expected_status` (`None` for any) raises `AssertionError`.
    """

    async def receive() -> Message:
        return await asyncio.Future()

    async def send(message: Message) -> None:
        if expected_status and message.get("status", expected_status) != expected_status:
            raise AssertionError(f"expected {expected_status}: {message}")

    options.setdefault("build_argument", build_scope)
    return Workload(lambda scope: app(scope, receive, send), **options)


@asynccontextmanager
async def run_lifespans(apps: Iterable[FastAPI]) -> AsyncGenerator[None]:
    """Start the lifespan of each of `apps`, and end them all on exit."""
    async with AsyncExitStack() as stack:
        for app in apps:
            await stack.enter_async_context(app.router.lifespan_context(app))
        yield


def print_table(title: str, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table. A `None` in `rows` is an empty cell."""

    def format_cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.{2 if abs(value) < 3 else 1 if abs(value) < 100 else 0}f}"
        return "" if value is None else str(value)

    header_row = list(columns)
    print(f"\n### {title}\n")
    for row in [header_row, ["---"] * len(header_row), *rows]:
        print(f"| {' | '.join(map(format_cell, row))} |", flush=True)
