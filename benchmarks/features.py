"""Times every algorithm and option, on every store and through every integration."""

import statistics
import tempfile
from typing import Any

import uvloop
from starlette.requests import HTTPConnection

from benchmarks.apps import (
    INTEGRATIONS,
    RATE,
    UNREACHABLE_AMOUNT,
    build_app,
    build_middleware_app,
    create_limiter,
)
from benchmarks.harness import (
    build_request_workload,
    build_scope,
    list_addresses,
    measure_workloads,
    print_table,
    time_round,
)
from ratelimit_asgi import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Limiter,
    Quota,
    Rule,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
    keys,
)
from ratelimit_asgi.dashboard import Dashboard
from tests.support.servers import RedisServer

DEFAULT = "the default algorithm"
ALGORITHMS = {
    DEFAULT: Rule(RATE),
    "SlidingLog": Rule(SlidingLog(RATE)),
    "SlidingWindow": Rule(SlidingWindow(RATE)),
    "FixedWindow": Rule(FixedWindow(RATE)),
    "TokenBucket": Rule(TokenBucket(RATE)),
    "LeakyBucket": Rule(LeakyBucket(RATE)),
    "Quota": Rule(Quota(f"{UNREACHABLE_AMOUNT}/day")),
    "Concurrency": Rule(Concurrency(UNREACHABLE_AMOUNT)),
}


def get_client_host(connection: HTTPConnection) -> str:
    """Return the peer's address, as a user's key function would."""
    return connection.scope["client"][0]


OPTIONS = {
    "two limits": Rule(f"{RATE}; {UNREACHABLE_AMOUNT}/hour"),
    "name": Rule(RATE, name="named"),
    "path and methods": Rule(RATE, path="/items/{id}", methods=["GET"]),
    "key=keys.header": Rule(RATE, key=keys.header("User-Agent")),
    "key function": Rule(RATE, key=get_client_host),
    "limit function": Rule(lambda connection: RATE),
    "cost": Rule(RATE, cost=2),
    "when": Rule(RATE, when=lambda connection: True),
    "count_if, counted": Rule(RATE, count_if=lambda status: True),
    "count_if, refunded": Rule(RATE, count_if=lambda status: False),
    "ban": Rule(RATE, ban="1 hour"),
    "shadow": Rule(RATE, shadow=True),
}


def build_proxied_scope(client: str) -> Any:
    """Return the scope of a proxied request from an IPv6 network that is unique to `client`."""
    _, high, middle, low = map(int, client.split("."))
    return build_scope("10.0.0.1", forwarded_for=f"2001:db8:{high:x}{middle:02x}:{low:x}::1")


def attach_dashboard(limiter: Limiter) -> Limiter:
    """Return `limiter`, with a dashboard that records its decisions."""
    Dashboard(limiter, authorize=lambda connection: False)
    return limiter


async def measure_column(integration: str, store: str | None, in_flight: int) -> dict[str, float]:
    """Return the microseconds that each rule adds through `integration` on `store`."""
    build, default_rule, load = INTEGRATIONS[integration], Rule(RATE), {"in_flight": in_flight}
    apps = {
        name: build(create_limiter(store), rule)
        for name, rule in (ALGORITHMS | OPTIONS).items()
        if not (rule.count_if and integration == "dependency")  # That needs the middleware.
    }
    workloads = {name: build_request_workload(app, **load) for name, app in apps.items()}
    proxied_app = build(create_limiter(store, trusted_proxies=["10.0.0.0/8"]), default_rule)
    workloads["IPv6 behind a proxy"] = build_request_workload(
        proxied_app, build_argument=build_proxied_scope, **load
    )
    refusing_app = build(create_limiter(store), Rule("1/hour"))
    await time_round(build_request_workload(refusing_app), list_addresses())
    others = {
        "refused": build_request_workload(refusing_app, 429, **load),
        "baseline": build_request_workload(build_app(), **load),
    }
    times = await measure_workloads(workloads | others)
    return {name: times[name] - times["baseline"] for name in workloads} | {
        "refused (total time)": times["refused"],
        "baseline (no limiter)": times["baseline"],
    }


async def measure_dashboard_overhead(store: str | None, in_flight: int) -> list[object]:
    """Return the microseconds that a dashboard adds, and their share of the baseline.

    It is timed separately, so that its flush every second occurs under a steady load.
    """
    added, shares = [], []
    for _ in range(9):
        apps = {
            "with": build_middleware_app(attach_dashboard(create_limiter(store)), Rule(RATE)),
            "without": build_middleware_app(create_limiter(store), Rule(RATE)),
            "baseline": build_app(),
        }
        times = await measure_workloads(
            {name: build_request_workload(app, in_flight=in_flight) for name, app in apps.items()}
        )
        added.append(times["with"] - times["without"])
        shares.append(added[-1] / times["baseline"])
    return [statistics.median(added), f"{statistics.median(shares):.1%}"]


def print_report(server: RedisServer) -> None:
    """Print the overhead of the dashboard, and of each algorithm and option."""
    with tempfile.TemporaryDirectory() as directory:
        stores = {
            "memory": (None, 1),
            "shared": (f"shared://{directory}", 1),
            "Redis": (server.url, 64),
        }
        columns = {
            f"{integration}, {title}": uvloop.run(measure_column(integration, *store))
            for integration in INTEGRATIONS
            for title, store in stores.items()
        }
        shares = [
            [title, *uvloop.run(measure_dashboard_overhead(*store))]
            for title, store in stores.items()
        ]
    print_table(
        "The dashboard's statistics", ["Store", "Microseconds", "Share of baseline"], shares
    )
    rows = next(iter(columns.values()))
    print_table(
        "Microseconds added by each algorithm and option (Redis with 64 in flight)",
        ["Rule", *columns],
        [[row, *(column.get(row) for column in columns.values())] for row in rows],
    )
