"""OpenTelemetry metrics: `instrument(limiter)`."""

from functools import cache
from weakref import WeakSet

lazy from opentelemetry.metrics import (
    CallbackOptions,
    MeterProvider,
    Observation,
    get_meter_provider,
)

from ratelimit_asgi._support.validation import require_extra
from ratelimit_asgi.core.engine import Engine
from ratelimit_asgi.core.events import Decided, Event
from ratelimit_asgi.limiter import Limiter
from ratelimit_asgi.metrics import instruments
from ratelimit_asgi.metrics.labels import BoundedRuleNames, get_queue_delay, summarize_result

__all__ = ["instrument"]


def instrument(limiter: Limiter, meter_provider: MeterProvider | None = None) -> None:
    """Record the metrics of `limiter` with `meter_provider`.

    `None` selects the global provider, even if that is set later.
    """
    require_extra("opentelemetry", "opentelemetry")
    instruments.require_limiter(limiter)
    _get_instruments(meter_provider or get_meter_provider()).add_engine(limiter.engine)


class _Instruments:
    """The instruments of one `provider`, which all its limiters share."""

    def __init__(self, provider: MeterProvider) -> None:
        self._engines: WeakSet[Engine] = WeakSet()
        self._rule_names = BoundedRuleNames()
        meter = provider.get_meter("ratelimit_asgi")
        self._requests = meter.create_counter(
            "ratelimit.requests", "{request}", instruments.REQUESTS_HELP
        )
        self._decisions = meter.create_counter(
            "ratelimit.decisions", "{decision}", instruments.DECISIONS_HELP
        )
        self._latency = meter.create_histogram(
            "ratelimit.store.latency",
            "s",
            instruments.LATENCY_HELP,
            explicit_bucket_boundaries_advisory=instruments.LATENCY_BOUNDS,
        )
        self._delay = meter.create_histogram(
            "ratelimit.queue.delay",
            "s",
            instruments.DELAY_HELP,
            explicit_bucket_boundaries_advisory=instruments.DELAY_BOUNDS,
        )
        meter.create_observable_gauge(
            "ratelimit.store.outage", [self._observe_outage], description=instruments.OUTAGE_HELP
        )

    def add_engine(self, engine: Engine) -> None:
        """Record the events of `engine`, unless they are already recorded."""
        if engine not in self._engines:
            self._engines.add(engine)
            engine.add_observer(self._observe_event)

    def _observe_event(self, event: Event) -> None:
        if type(event) is not Decided:
            return
        result = event.result
        if not event.repeat:
            self._requests.add(1)
        for rule, outcome, cause in summarize_result(result).labels:
            labels = {"rule": self._rule_names.get_label(rule), "outcome": outcome, "cause": cause}
            self._decisions.add(1, labels)
        if not result.degraded:
            self._latency.record(event.latency)
        if result.delay:
            rule, seconds = get_queue_delay(result)
            self._delay.record(seconds, {"rule": self._rule_names.get_label(rule)})

    def _observe_outage(self, options: CallbackOptions) -> list[Observation]:
        return [Observation(int(instruments.has_outage(self._engines)))]


_get_instruments = cache(_Instruments)
