"""Measures the throughput of one uvicorn worker on Redis, under `wrk`."""

import os
import re
import statistics
import subprocess
from contextlib import ExitStack

from fastapi import FastAPI

from benchmarks.apps import INTEGRATIONS, RATE, UNREACHABLE_AMOUNT, build_app, create_limiter
from benchmarks.harness import print_table
from benchmarks.peer_apps import PEERS, SLOWAPI
from ratelimit_asgi import Rule
from tests.support.servers import RedisServer, run_uvicorn_process

BASELINE = "no limiter"
APP_NAMES = [BASELINE, *INTEGRATIONS, SLOWAPI, "slowapi, its default", "traffik, middleware"]
RUN_COUNT = 7
_MILLISECONDS_BY_UNIT = {"us": 0.001, "ms": 1, "s": 1000}


def create_app() -> FastAPI | None:
    """Return the app that the environment variables `APP_NAME` and `STORE` select."""
    name, url = os.environ["APP_NAME"], os.environ["STORE"]
    if name in INTEGRATIONS:
        return INTEGRATIONS[name](create_limiter(url), Rule(RATE))
    return build_app() if name == BASELINE else PEERS[name].build(url, UNREACHABLE_AMOUNT, "minute")


def run_wrk(url: str) -> tuple[float, float]:
    """Return the requests per second at `url`, and the 99th percentile latency in milliseconds."""
    command = ["wrk", "-t1", "-c64", "-d2s", "--latency", f"{url}/items/7"]
    output = subprocess.check_output(command, text=True)
    assert "Non-2xx" not in output, output
    [rate] = re.findall(r"Requests/sec:\s*([\d.]+)", output)
    [(p99, unit)] = re.findall(r"99%\s+([\d.]+)(\w+)", output)
    return float(rate), float(p99) * _MILLISECONDS_BY_UNIT[unit]


def print_report(server: RedisServer) -> None:
    """Print each app's median throughput and p99 latency."""
    with ExitStack() as stack:
        urls = {
            name: stack.enter_context(
                run_uvicorn_process(
                    "benchmarks.server:create_app",
                    "--factory",
                    env={"APP_NAME": name, "STORE": server.url},
                )
            )
            for name in APP_NAMES
        }
        runs = [{name: run_wrk(url) for name, url in urls.items()} for _ in range(RUN_COUNT)]
    rates, p99s = (
        {name: statistics.median(run[name][metric_index] for run in runs) for name in APP_NAMES}
        for metric_index in (0, 1)
    )
    print_table(
        f"One uvicorn worker on Redis under wrk -c64 (the median of {RUN_COUNT} runs)",
        ["App", "Requests a second", "Share of baseline", "Times slowapi's", "p99 (ms)"],
        [
            [name, rate, f"{rate / rates[BASELINE]:.0%}", rate / rates[SLOWAPI], p99s[name]]
            for name, rate in rates.items()
        ],
    )
