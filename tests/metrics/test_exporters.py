import re
import subprocess
import sys

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry

from ratelimit_asgi import (
    Concurrency,
    LeakyBucket,
    Limiter,
    Quota,
    Rule,
    opentelemetry,
    prometheus,
)
from ratelimit_asgi.metrics.labels import MAX_RULE_COUNT
from ratelimit_asgi.metrics.worker_totals import WorkerTotals
from tests.support.dashboard import DashboardClient, build_dashboard_app, respond_ok
from tests.support.polling import wait_until_async
from tests.support.servers import ROOT, RedisServer, find_program


class Prometheus:
    def __init__(self):
        self.registry = CollectorRegistry()

    def instrument(self, limiter):
        return prometheus.instrument(limiter, self.registry)

    def read_metric(self, name):
        """Return the values of `name` by labels. A histogram's value is (count, sum)."""
        [family] = [
            family
            for family in self.registry.collect()
            if family.name.startswith(name.replace(".", "_"))
        ]
        values = {}
        for sample in family.samples:
            labels = tuple(sample.labels.values())
            if family.type != "histogram":
                values[labels] = sample.value
            elif "le" not in sample.labels:
                values[labels] = (*values.get(labels, ()), sample.value)
        return values


class OpenTelemetry:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def instrument(self, limiter):
        opentelemetry.instrument(limiter, self.provider)

    def read_metric(self, name):
        [resource] = self.reader.get_metrics_data().resource_metrics
        [metric] = [
            metric
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == name
        ]
        return {
            tuple(point.attributes.values()): point.value
            if hasattr(point, "value")
            else (point.count, point.sum)
            for point in metric.data.data_points
        }


@pytest.fixture(params=[Prometheus, OpenTelemetry])
def metrics(request):
    return request.param()


async def test_decisions_are_labelled_by_rule_outcome_and_cause(metrics, memory_limiter):
    metrics.instrument(memory_limiter)
    app = build_dashboard_app(
        memory_limiter,
        Rule("1/minute", path="/rate", name="a"),
        Rule(Quota("1/day"), path="/quota", name="b"),
        Rule(Concurrency(0), path="/slots", name="c"),
        Rule("1/minute", path="/ban", name="d", ban="1 hour"),
        Rule("1/minute", path="/shadow", name="e", shadow=True),
    )
    for path in "/rate", "/quota", "/slots", "/ban", "/shadow":
        await DashboardClient(app).get_statuses(3, path=path)

    assert metrics.read_metric("ratelimit.decisions") == {
        **{(rule, "admitted", "none"): 1 for rule in "abde"},
        ("a", "refused", "rate"): 2,
        ("b", "refused", "quota"): 2,
        ("c", "refused", "concurrency"): 3,
        ("d", "refused", "ban"): 2,
        ("e", "admitted", "shadow"): 2,
    }
    assert metrics.read_metric("ratelimit.requests") == {(): 15}
    check_count, seconds = metrics.read_metric("ratelimit.store.latency")[()]
    assert check_count == 15 and seconds > 0


async def test_labels_omit_keys_and_raw_paths_and_requests_count_once(metrics, memory_limiter):
    metrics.instrument(memory_limiter)
    app = build_dashboard_app(memory_limiter, Rule("9/minute"))
    app.get("/users/{id}")(memory_limiter.limit("9/minute")(respond_ok))
    for index in range(3):
        await DashboardClient(app).get_statuses(1, f"192.0.2.{index}", f"/users/{index}")
    assert metrics.read_metric("ratelimit.decisions") == {
        ("app 9/minute", "admitted", "none"): 3,
        ("GET /users/{id} 9/minute", "admitted", "none"): 3,
    }
    assert metrics.read_metric("ratelimit.requests") == {(): 3}


async def test_queue_delay_records_only_delayed_requests(metrics, memory_limiter):
    metrics.instrument(memory_limiter)
    for _ in range(5):
        await memory_limiter.hit(LeakyBucket("2/second", queue=2), "user-a", name="queue")
    assert metrics.read_metric("ratelimit.queue.delay") == {("queue",): (2, 0.5 + 1)}


@pytest.mark.server
async def test_outage_gauge_tracks_store_availability(metrics):
    with RedisServer() as redis:
        limiter = Limiter(redis.url, on_outage="refuse", timeout=10)
        metrics.instrument(limiter)
        assert metrics.read_metric("ratelimit.store.outage") == {(): 0}
        redis.kill()
        await limiter.hit("9/minute", "user-a", name="a")
        assert metrics.read_metric("ratelimit.store.outage") == {(): 1}
        assert metrics.read_metric("ratelimit.decisions") == {("a", "refused", "outage"): 1}
        redis.start()
        await wait_until_async(lambda: metrics.read_metric("ratelimit.store.outage") == {(): 0})


async def test_limiters_are_summed_and_instrumented_once(metrics):
    limiters = [Limiter("memory://"), Limiter("memory://")]
    for limiter in limiters * 2:
        metrics.instrument(limiter)
    for limiter in limiters:
        await limiter.hit("9/minute", "user-a")
    assert metrics.read_metric("ratelimit.requests") == {(): 2}


async def test_excess_rule_names_are_labelled_other(metrics, memory_limiter):
    metrics.instrument(memory_limiter)
    for customer in range(MAX_RULE_COUNT + 50):
        await memory_limiter.hit("1/minute", "user-a", name=f"customer-{customer}")
    decisions = metrics.read_metric("ratelimit.decisions")
    assert (len(decisions), decisions["(other)", "admitted", "none"]) == (MAX_RULE_COUNT + 1, 50)


def test_worker_exit_keeps_counts_and_clears_outage(tmp_path):
    script = (
        "import pathlib, sys; from ratelimit_asgi.metrics.worker_totals import WorkerTotals; "
        "totals = WorkerTotals(pathlib.Path(sys.argv[1])); "
        "assert totals.add_increments({('requests', ''): 5}, True).outage_pids"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "totals"], cwd=ROOT, check=True)
    totals = WorkerTotals(tmp_path / "totals").add_increments({("requests", ""): 2}, False)
    assert (totals.values, totals.outage_pids) == ({("requests", ""): 7}, set())


def test_forked_child_discards_counts_buffered_by_parent():
    script = """
import asyncio, os
from prometheus_client import REGISTRY
from ratelimit_asgi import Limiter, prometheus

limiter = Limiter("memory://")
prometheus.instrument(limiter)
asyncio.run(limiter.hit("9/minute", "user-a"))
if os.fork():
    os.wait()
print(REGISTRY.get_sample_value("ratelimit_requests_total"))
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=30)
    child_count, parent_count = map(float, output.split())
    assert (child_count, parent_count) == (0, 1)


@pytest.mark.server
async def test_exposition_passes_promtool_and_has_every_alerted_metric(memory_limiter):
    app = build_dashboard_app(memory_limiter)
    app.add_route("/metrics", Prometheus().instrument(memory_limiter))
    for _ in range(3):
        await memory_limiter.hit(LeakyBucket("1/second"), "user-a", name='a "b"\\\nc')
    exposition = (await DashboardClient(app).request("GET", "/metrics")).text

    subprocess.run(
        [find_program("promtool"), "check", "metrics"], input=exposition, text=True, check=True
    )
    alerted_names = set(
        re.findall(r"ratelimit_\w+(?=[\[{ )])", (ROOT / "examples/alerts.yml").read_text())
    )
    assert len(alerted_names) >= 5
    assert alerted_names <= set(re.findall(r"^\w+", exposition, re.MULTILINE))


@pytest.mark.server
def test_example_alerts_fire_only_for_failing_job():
    test_file = ROOT / "tests/metrics/alerts_test.yml"
    subprocess.run([find_program("promtool"), "test", "rules", test_file], check=True)
