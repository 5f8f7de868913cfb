"""Measures how the middleware's overhead scales with keys, rules, log entries and concurrency."""

import random
import tempfile
from collections.abc import Callable

import uvloop

from benchmarks.apps import RATE, build_app, build_middleware_app, create_limiter
from benchmarks.harness import (
    Workload,
    build_request_workload,
    build_scope,
    list_addresses,
    measure_workloads,
    print_table,
    time_round,
)
from ratelimit_asgi import Rule, SlidingLog, keys
from ratelimit_asgi.stores import MemoryStore, SharedStore
from ratelimit_asgi.testing import ManualClock
from tests.support.servers import RedisServer

MAX_KEY_COUNT = 1_100_000


async def build_keys_workload(store: object, count: int, in_flight: int) -> Workload:
    """Return a workload on `store`, prefilled with `count` client keys."""
    limiter, limit, clients = create_limiter(store), "1000000/day", list_addresses(count)
    prefill_workload = Workload(
        lambda address: limiter.hit(limit, keys.ip.of(address), name="all"), in_flight=in_flight
    )
    await time_round(prefill_workload, clients)
    random.shuffle(clients)
    app = build_middleware_app(limiter, Rule(limit, name="all"))
    return build_request_workload(app, clients=clients, in_flight=in_flight)


def build_rules_workload(store: object, count: int, in_flight: int) -> Workload:
    """Return a workload with `count` rules, of which one matches. Each path is unique."""
    other_rules = [Rule(RATE, path=f"/section-{index}/{{id}}") for index in range(count - 1)]
    app = build_middleware_app(create_limiter(store), *other_rules, Rule(RATE, path="/items/{id}"))
    return build_request_workload(app, in_flight=in_flight, build_argument=build_unique_path_scope)


def build_unique_path_scope(client: str) -> object:
    """Return the scope of a request from `client` for a random item."""
    return build_scope(client, f"/items/{random.randrange(10**9)}")


async def build_log_workload(store: object, entry_count: int, in_flight: int) -> Workload:
    """Return a workload on one log of `entry_count` entries. Each request adds and expires one."""
    clock = ManualClock()
    app = build_middleware_app(
        create_limiter(store, clock=clock), Rule(SlidingLog(f"1000000/{entry_count}s"))
    )
    request_workload = build_request_workload(app, clients=list_addresses(1))
    workload = Workload(
        lambda scope: clock.advance(1) or request_workload.call(scope),
        request_workload.clients,
        in_flight,
        build_scope,
    )
    await time_round(workload, request_workload.clients * entry_count)
    return workload


async def measure_column(create_store: Callable[[], object], in_flight: int) -> dict[str, float]:
    """Return the microseconds added at each size, each on a store from `create_store`."""
    workloads = {}
    for count in 1, 1000, 10_000, 100_000, 1_000_000:
        workloads[f"keys: {count:,}"] = await build_keys_workload(create_store(), count, in_flight)
    for count in 1, 20, 200:
        workloads[f"rules: {count}"] = build_rules_workload(create_store(), count, in_flight)
    for count in 10, 1000, 10_000:
        workloads[f"log entries: {count:,}"] = await build_log_workload(
            create_store(), count, in_flight
        )
    for count in 1, 64, 1000:
        app = build_middleware_app(create_limiter(create_store()), Rule(RATE))
        workloads[f"in flight: {count:,}"] = build_request_workload(app, in_flight=count)
    times = await measure_workloads(workloads | {"baseline": build_request_workload(build_app())})
    return {name: times[name] - times["baseline"] for name in workloads}


def print_report(server: RedisServer) -> None:
    """Print the middleware's overhead by size and store."""
    with tempfile.TemporaryDirectory() as directory:
        stores = {
            "Memory": (lambda: MemoryStore(MAX_KEY_COUNT), 1),
            "Shared": (lambda: SharedStore(tempfile.mkdtemp(dir=directory), MAX_KEY_COUNT), 1),
            "Redis, 64 in flight": (lambda: server.url, 64),
        }
        columns = {title: uvloop.run(measure_column(*store)) for title, store in stores.items()}
    print_table(
        "Microseconds added by the middleware, by size",
        ["Size", *columns],
        [[row, *(column[row] for column in columns.values())] for row in columns["Memory"]],
    )
