"""The descriptions and histogram buckets that Prometheus and OpenTelemetry share."""

from collections.abc import Iterable

from ratelimit_asgi.core.engine import Engine
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.limiter import Limiter

REQUESTS_HELP = "Requests and direct calls that matched at least one limit."
DECISIONS_HELP = "Admissions by each rule, and refusals by the rule with the longest wait."
LATENCY_HELP = "Time that the store took to decide a check."
DELAY_HELP = "Time that delayed requests spent in a queue."
OUTAGE_HELP = "1 while the store is unavailable, otherwise 0."

# In seconds. A memory store responds in microseconds, and Redis may take until the timeout.
LATENCY_BOUNDS = (0.00001, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1)
DELAY_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


def has_outage(engines: Iterable[Engine]) -> bool:
    """Return whether the store of any of `engines` is unavailable."""
    return any(engine.get_store_handle().outage for engine in engines)


def require_limiter(limiter: object) -> None:
    """Raise `ConfigError` unless `limiter` is a `Limiter`."""
    if not isinstance(limiter, Limiter):
        raise ConfigError(
            f"limiter must be a Limiter, got {type(limiter).__name__}; create one with "
            "`limiter = Limiter()`, and also pass `limiter=limiter` to the middleware"
        )
