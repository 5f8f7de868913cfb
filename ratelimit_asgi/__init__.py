"""A rate limiter for FastAPI, Starlette and any ASGI app."""

from ratelimit_asgi import keys
from ratelimit_asgi.algorithms import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Quota,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
)
from ratelimit_asgi.asgi.charge import Charge
from ratelimit_asgi.asgi.responses import RateLimitExceeded
from ratelimit_asgi.core.decision import Decision
from ratelimit_asgi.core.events import Decided, Outage, Recovery
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.limiter import Limiter
from ratelimit_asgi.middleware import RateLimitMiddleware
from ratelimit_asgi.rules.rule import Rule

__all__ = [
    "Charge",
    "Concurrency",
    "ConfigError",
    "Decided",
    "Decision",
    "FixedWindow",
    "LeakyBucket",
    "Limiter",
    "Outage",
    "Quota",
    "RateLimitExceeded",
    "RateLimitMiddleware",
    "Recovery",
    "Rule",
    "SlidingLog",
    "SlidingWindow",
    "TokenBucket",
    "keys",
]
