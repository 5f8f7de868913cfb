"""Prometheus metrics: `app.add_route("/metrics", instrument(limiter))`."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, count
from weakref import WeakSet

from starlette.types import Receive, Scope, Send
lazy from prometheus_client import REGISTRY, CollectorRegistry, Metric, make_asgi_app
lazy from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
)

from ratelimit_asgi._support.logger import logger
from ratelimit_asgi._support.validation import require_extra
from ratelimit_asgi.core.engine import Engine
from ratelimit_asgi.core.events import Decided, Event
from ratelimit_asgi.errors import StoreError
from ratelimit_asgi.limiter import Limiter
from ratelimit_asgi.metrics import instruments
from ratelimit_asgi.metrics.buffer import DecisionBuffer
from ratelimit_asgi.metrics.labels import DecisionLabels, get_queue_delay
from ratelimit_asgi.metrics.worker_totals import Series, Totals, WorkerTotals
from ratelimit_asgi.stores.workers import get_run_directory

__all__ = ["Metrics", "instrument"]

_REQUESTS_SERIES: Series = "requests", ""
_BUCKET_BOUNDS = frozendict(latency=instruments.LATENCY_BOUNDS, delay=instruments.DELAY_BOUNDS)
_registry_indexes = count()


def instrument(limiter: Limiter, registry: CollectorRegistry | None = None) -> Metrics:
    """Add the metrics of `limiter` to `registry`, and return an ASGI app that serves it.

    `None` selects the global registry. Each worker reports the totals of all its server's workers.
    """
    require_extra("prometheus", "prometheus_client")
    instruments.require_limiter(limiter)
    metrics = _get_metrics(REGISTRY if registry is None else registry)
    metrics.add_engine(limiter.engine)
    return metrics


@cache
def _get_metrics(registry: CollectorRegistry) -> Metrics:
    metrics = Metrics(registry)
    registry.register(metrics)
    return metrics


class Metrics:
    """A Prometheus collector, and an ASGI app that serves every metric in `registry`."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._app = make_asgi_app(registry)
        self._engines: WeakSet[Engine] = WeakSet()
        self._buffer = _SeriesBuffer(f"metrics-{next(_registry_indexes)}.json", self._engines)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def add_engine(self, engine: Engine) -> None:
        """Count the events of `engine`, unless they are already counted."""
        if engine not in self._engines:
            self._engines.add(engine)
            engine.add_observer(self._buffer.observe_event)

    def describe(self) -> Iterator[Metric]:
        """Return the metric families without values, for the registry's duplicate check."""
        return _build_families(Totals())

    def collect(self) -> Iterator[Metric]:
        """Return the metric families with the current totals of all workers."""
        return _build_families(self._buffer.update_totals())


class _SeriesBuffer(DecisionBuffer):
    """Adds the counts of `engines` to the totals in `file_name`, in the server's run directory."""

    def __init__(self, file_name: str, engines: WeakSet[Engine]) -> None:
        self._file_name = file_name
        self._engines = engines
        super().__init__()

    def _reset_state(self) -> None:
        super()._reset_state()
        self._update_lock = threading.Lock()
        self._histograms: defaultdict[Series, float] = defaultdict(int)
        # If a write fails, the next update includes its increments.
        self._unwritten_increments: defaultdict[Series, float] = defaultdict(int)
        self._worker_totals: WorkerTotals | None = None

    def observe_event(self, event: Event) -> None:
        """Count `event`. Any event schedules a flush, which also updates the outage gauge."""
        with self._lock:
            if type(event) is Decided:
                self._count_decision(event)
                if not event.result.degraded:
                    self._add_sample("latency", "", event.latency)
                if event.result.delay:
                    self._add_sample("delay", *get_queue_delay(event.result))
            if not self._is_flush_scheduled:
                self._get_worker_totals()  # At exit, a process cannot detect that it is a worker.
                self.schedule_flush()

    async def flush(self) -> None:
        try:
            self.update_totals()
        except OSError as error:
            logger.warning("Cannot share the metrics with the other workers: %s", error)

    def update_totals(self) -> Totals:
        """Add the buffered counts to the totals of all workers, and return those totals."""
        with self._update_lock:
            with self._lock:
                counts, worker_totals = self._drain_counts(), self._get_worker_totals()
                histograms, self._histograms = self._histograms, defaultdict(int)
            increments = self._unwritten_increments
            increments[_REQUESTS_SERIES] += counts.request_count
            for labels, decision_count in counts.decisions.items():
                increments["decisions", *labels] += decision_count
            for series, increment in histograms.items():
                increments[series] += increment
            totals = worker_totals.add_increments(increments, instruments.has_outage(self._engines))
            increments.clear()
            return totals

    def _add_sample(self, metric: str, rule: str, seconds: float) -> None:
        self._histograms[metric, rule, str(bisect_left(_BUCKET_BOUNDS[metric], seconds))] += 1
        self._histograms[metric, rule, "sum"] += seconds

    def _get_worker_totals(self) -> WorkerTotals:
        # The limiter's store is unsuitable: each host is scraped separately, also in an outage.
        if self._worker_totals is None:
            try:
                run_directory = get_run_directory()
            except StoreError as error:
                logger.error("Each worker reports only its own metrics: %s", error)
                run_directory = None
            self._worker_totals = WorkerTotals(run_directory and run_directory / self._file_name)
        return self._worker_totals


def _build_families(totals: Totals) -> Iterator[Metric]:
    request_count = totals.values.get(_REQUESTS_SERIES, 0)
    yield CounterMetricFamily("ratelimit_requests", instruments.REQUESTS_HELP, request_count)

    decisions = CounterMetricFamily(
        "ratelimit_decisions", instruments.DECISIONS_HELP, labels=DecisionLabels._fields
    )
    for (metric, *labels), value in totals.values.items():
        if metric == "decisions":
            decisions.add_metric(labels, value)
    yield decisions

    latency = HistogramMetricFamily("ratelimit_store_latency_seconds", instruments.LATENCY_HELP)
    latency.add_metric([], *_build_histogram(totals, "latency", ""))
    yield latency

    delay = HistogramMetricFamily(
        "ratelimit_queue_delay_seconds", instruments.DELAY_HELP, labels=["rule"]
    )
    for rule in sorted({rule for metric, rule, *_ in totals.values if metric == "delay"}):
        delay.add_metric([rule], *_build_histogram(totals, "delay", rule))
    yield delay

    in_outage = bool(totals.outage_pids)
    yield GaugeMetricFamily("ratelimit_store_outage", instruments.OUTAGE_HELP, in_outage)


def _build_histogram(
    totals: Totals, metric: str, rule: str
) -> tuple[Sequence[tuple[str, float]], float]:
    """Return the (upper bound, cumulative count) of each bucket, and the sum of the samples."""
    bounds = [*(str(float(bound)) for bound in _BUCKET_BOUNDS[metric]), "+Inf"]
    counts = [totals.values.get((metric, rule, str(index)), 0) for index in range(len(bounds))]
    buckets = list(zip(bounds, accumulate(counts), strict=True))
    return buckets, totals.values.get((metric, rule, "sum"), 0)
