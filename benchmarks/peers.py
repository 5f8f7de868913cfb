"""Compares each integration, with the default algorithm and all headers, with the peers."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import redis
import uvloop
from matplotlib.figure import Figure

from benchmarks.apps import INTEGRATIONS, UNREACHABLE_AMOUNT, build_app, create_limiter
from benchmarks.harness import (
    CLIENT_COUNT,
    build_request_workload,
    list_addresses,
    measure_workloads,
    print_table,
    run_lifespans,
    time_round,
)
from benchmarks.peer_apps import PEERS, SLOWAPI
from ratelimit_asgi import Rule
from tests.support.servers import RedisServer

PLOT_PATH = Path(__file__).parent / "peers.png"
SHARED = "ours, middleware, shared store"


class Case(NamedTuple):
    """The store and the load for one column of the comparison."""

    title: str
    on_redis: bool
    in_flight: int
    refused: bool = False
    clients: int = CLIENT_COUNT


CASES = [
    Case("Memory", False, 1),
    Case("Redis, 1 in flight", True, 1),
    Case("Redis, 64 in flight", True, 64),
    Case("Refused, memory", False, 1, refused=True),
    Case("Refused, Redis, 64, one client", True, 64, refused=True, clients=1),
    Case("Refused, Redis, 64, all clients", True, 64, refused=True),
]


async def run_case(case: Case, server: RedisServer, directory: str) -> dict[str, float]:
    """Return each app's microseconds above the baseline or, for refusals, in total."""
    url = server.url if case.on_redis else None
    amount, unit = (1, "hour") if case.refused else (UNREACHABLE_AMOUNT, "minute")
    rule = Rule(f"{amount}/{unit}")
    apps = {name: app for name, peer in PEERS.items() if (app := peer.build(url, amount, unit))}
    apps |= {
        f"ours, {integration}": build(create_limiter(url), rule)
        for integration, build in INTEGRATIONS.items()
    }
    if not case.on_redis:
        apps[SHARED] = INTEGRATIONS["middleware"](create_limiter(f"shared://{directory}"), rule)
    load = {"clients": list_addresses(case.clients), "in_flight": case.in_flight}
    async with run_lifespans(apps.values()):
        if case.refused:
            for app in apps.values():
                await time_round(build_request_workload(app, None), list_addresses(case.clients))
        status = 429 if case.refused else 200
        workloads = {
            name: build_request_workload(app, status, **load) for name, app in apps.items()
        }
        times = await measure_workloads(
            workloads | {"baseline": build_request_workload(build_app(), **load)}
        )
    baseline_time = times.pop("baseline")
    return {name: time - (0 if case.refused else baseline_time) for name, time in times.items()} | {
        "baseline (no limiter)": baseline_time
    }


def print_report(server: RedisServer) -> None:
    """Print the comparison tables, and save the plot to `PLOT_PATH`."""
    results = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory, redis.from_url(server.url) as client:
            results.append(uvloop.run(run_case(case, server, directory)))
            client.flushall()
    names = [
        *PEERS,
        *(f"ours, {integration}" for integration in INTEGRATIONS),
        SHARED,
        "baseline (no limiter)",
    ]
    headers = {name: peer.headers for name, peer in PEERS.items()} | {"baseline (no limiter)": ""}
    titles = [case.title for case in CASES]
    print_table(
        "Microseconds added to a request (for refusals, the total time)",
        ["Limiter", "Sends limit headers", *titles],
        [
            [name, headers.get(name, "yes"), *(times.get(name) for times in results)]
            for name in names
        ],
    )
    per_route = [name for name, peer in PEERS.items() if peer.per_route]
    print_table(
        "The peer's cost divided by ours",
        ["Ours", "Against", *titles],
        [
            [
                integration,
                label,
                *(
                    _get_min_time(times, peer_names) / times[f"ours, {integration}"]
                    for times in results
                ),
            ]
            for integration, label, peer_names in [
                ("middleware", "the best peer", list(PEERS)),
                ("decorator", "the best per-route peer", per_route),
                ("dependency", "the best per-route peer", per_route),
                ("middleware", SLOWAPI, [SLOWAPI]),
            ]
        ],
    )
    _save_plot(results[:3], titles, names[:-2])


def _get_min_time(times: dict[str, float], names: list[str]) -> float:
    return min(times[name] for name in names if name in times)


def _save_plot(results: list[dict[str, float]], titles: list[str], names: list[str]) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    colours = ["#2563eb" if name.startswith("ours") else "#a3aab5" for name in names]
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, times, title in zip(panels, results, titles, strict=False):
        bars = axes.barh(names, [times.get(name, 0) for name in names], color=colours)
        axes.bar_label(
            bars, [f"{times[name]:.0f}" if name in times else "n/a" for name in names], padding=3
        )
        axes.set(title=title, xticks=[], xmargin=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Microseconds added to a request (less is better)", size="medium")
    figure.savefig(PLOT_PATH, dpi=110)
    print(f"\nThe plot is in {PLOT_PATH}")
