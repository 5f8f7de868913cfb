"""Metrics and statistics on real workers. `LIGHT_CLIENTS=100000 pytest -s` is the full load."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.polling import wait_until
from tests.support.servers import RedisServer, find_free_port, find_program, run_server

LIGHT_CLIENTS = int(os.getenv("LIGHT_CLIENTS", "2000"))
CONNECTION_COUNT = 16
APP = "tests.integration.apps.metrics:app"

# Of every 16 requests, 10 come from new clients, and 3, 2 and 1 from three heavy hitters.
SCRIPT = """
local heavy = {1, 1, 1, 2, 2, 3}
local sent, received, total = 0, 0, %d
function request()
  sent = sent + 1
  local heavy_id = heavy[sent %% 16 + 1]
  local light = string.format("10.%%d.%%d.%%d", sent / 65536, sent / 256 %% 256, sent %% 256)
  local address = heavy_id and "192.0.2." .. heavy_id or light
  return wrk.format(nil, "/", {["X-Forwarded-For"] = address})
end
function response()
  received = received + 1
  if received == total then print("done"); io.flush(); wrk.thread:stop() end
end
"""


def run_wrk(url, script):
    """Load `url`, and return the numbers of admitted and refused responses that wrk counted."""
    script.write_text(SCRIPT % (LIGHT_CLIENTS * 16 // 10))
    command = [
        find_program("wrk"),
        "-t1",
        f"-c{CONNECTION_COUNT}",
        "-d150",
        "--timeout",
        "30",
        "-s",
        script,
    ]
    with subprocess.Popen([*command, url], stdout=subprocess.PIPE, text=True) as wrk:
        # Without the signal, wrk sleeps for the rest of its duration.
        next(line for line in wrk.stdout if line == "done\n")
        wrk.send_signal(signal.SIGINT)
        summary = wrk.stdout.read()
    assert "Socket errors" not in summary
    refused = int(re.search(r"Non-2xx or 3xx responses: (\d+)", summary)[1])
    return int(re.search(r"(\d+) requests in", summary)[1]) - refused, refused


def scrape_totals(url):
    """Return the numbers of admitted and refused requests in the Prometheus metrics."""
    families = text_string_to_metric_families(httpx2.get(f"{url}/ops/metrics", timeout=30).text)
    samples = [sample for family in families for sample in family.samples]
    refused = sum(sample.value for sample in samples if sample.labels.get("outcome") == "refused")
    [requests] = [sample.value for sample in samples if sample.name == "ratelimit_requests_total"]
    return requests - refused, refused


@pytest.mark.parametrize(
    ("server", "store_type"), [("uvicorn", "redis"), ("uvicorn", "shared"), ("gunicorn", "default")]
)
def test_totals_match_wrk_counts(server, store_type, tmp_path):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    flags = {
        "uvicorn": ["--port", port, "--no-proxy-headers"],
        "gunicorn": ["-b", f"127.0.0.1:{port}", "-k", "asgi", "--preload", "--no-control-socket"],
    }[server]
    command = [sys.executable, "-m", server, APP, "--workers", 2, "--log-level", "error", *flags]
    with ExitStack() as stack:
        store = {"shared": f"shared://{tmp_path}/counts", "default": ""}.get(store_type)
        store = stack.enter_context(RedisServer()).url if store is None else store
        stack.enter_context(run_server(command, port, env={"STORE": store}))

        workers = {}

        def have_both_workers_counted():
            with httpx2.Client(base_url=url, timeout=30) as connection:
                if (pid := connection.get("/ops/worker").json()) not in workers:
                    workers[pid] = connection.get("/").raise_for_status()
            return len(workers) == 2

        wait_until(have_both_workers_counted, timeout=60)
        admitted, refused = run_wrk(url, tmp_path / "clients.lua")
        admitted += len(workers)

        def get_converged_statistics():
            statistics = httpx2.get(f"{url}/ops/api/statistics", timeout=30).json()
            totals = statistics["admitted"], statistics["refused"]
            is_consistent = all(scrape_totals(url) == totals for _ in range(4))
            return is_consistent and totals[0] >= admitted and totals[1] >= refused and statistics

        statistics = wait_until(get_converged_statistics)

    print(f"\nwrk: {admitted, refused}; reported: {statistics['admitted'], statistics['refused']}")
    assert statistics["admitted"] + statistics["refused"] - admitted - refused <= CONNECTION_COUNT
    offenders = statistics["offenders"]
    assert [offender["key"] for offender in offenders] == [
        f"ip:192.0.2.{host}" for host in (1, 2, 3)
    ]
    assert sum(offender["count"] for offender in offenders) == statistics["refused"]


def test_worker_replacement_loses_no_count():
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "gunicorn", APP, "--bind", f"127.0.0.1:{port}", "--preload"]
    command += ["--workers", 2, "--worker-class", "uvicorn.workers.UvicornWorker"]
    command += ["--no-control-socket", "--max-requests", 5, "--log-level", "error"]
    with run_server(command, port, env={"STORE": ""}):
        workers, statuses = set(), Counter()
        while len(workers) < 5 or statuses[429] == 0:
            with suppress(httpx2.TransportError):  # An exiting worker closes unread connections.
                statuses[httpx2.get(url, timeout=30).status_code] += 1
                workers.add(httpx2.get(f"{url}/ops/worker", timeout=30).json())

        def are_totals_exact():
            with suppress(httpx2.TransportError):
                statistics = httpx2.get(f"{url}/ops/api/statistics", timeout=30).json()
                totals = statistics["admitted"], statistics["refused"]
                return totals == scrape_totals(url) == (statuses[200], statuses[429])

        wait_until(are_totals_exact)
