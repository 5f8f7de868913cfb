"""Limits for reading stored counters whose algorithm, period or amount is unknown.

A stored key includes the algorithm and the period but not the amount. A probe therefore has the
capacity `MAX_AMOUNT` where the true one is unknown, and `capacity - remaining` is the usage.
"""

from contextlib import suppress

from ratelimit_asgi.errors import ConfigError

from .base import Algorithm
from .bucket import LeakyBucket, TokenBucket
from .concurrency import Concurrency
from .fixed_window import FixedWindow
from .limits import parse_limits, split_limits
from .quota import NOMINAL_DAYS_BY_UNIT, Quota
from .rates import MAX_AMOUNT, split_rate
from .sliding_log import RollingWindow, SlidingLog
from .sliding_window import SlidingWindow
from .text import restore_limit

_WINDOWS = RollingWindow, SlidingLog, SlidingWindow, FixedWindow
_COMMON_PERIODS = (
    *(f"{count} seconds" for count in (1, 2, 3, 5, 10, 15, 20, 30)),
    *(f"{count} minutes" for count in (1, 2, 3, 5, 10, 15, 20, 30)),
    *(f"{count} hours" for count in (1, 2, 3, 4, 6, 8, 12)),
    *(f"{count} days" for count in (1, 7, 30, 31, 365)),
)


def build_probe_limits() -> list[Algorithm]:
    """Return a probe for each built-in algorithm and common period.

    The buckets drain at the minimum rate, so they show only whether a counter is in use.
    """
    return [
        *(window(f"{MAX_AMOUNT}/{period}") for window in _WINDOWS for period in _COMMON_PERIODS),
        *(bucket for period in _COMMON_PERIODS for bucket in _build_buckets(f"1/{period}")),
        *(Quota(f"{MAX_AMOUNT}/{unit}") for unit in NOMINAL_DAYS_BY_UNIT),
        Concurrency(MAX_AMOUNT),
    ]


def parse_probe_limits(text: str) -> list[Algorithm]:
    """Return the limits that an operator's `text` may mean.

    A bare rate expands to every built-in algorithm that supports its period. Text that names an
    algorithm, which may be a user's, means only that one. Invalid text raises `ConfigError`.
    """
    return [limit for part in split_limits(text) for limit in _expand_limit(part)]


def _expand_limit(text: str) -> list[Algorithm]:
    try:
        _, _, unit = split_rate(text)
    except ConfigError:
        limit = restore_limit(text)
        return [limit] if limit and not limit.is_ban else list(parse_limits(text))
    if unit == "month":
        return [Quota(text)]
    limits = [*(window(text) for window in _WINDOWS), *_build_buckets(text)]
    with suppress(ConfigError):  # Most periods are not calendar periods.
        limits.append(Quota(text))
    return limits


def _build_buckets(rate: str) -> list[Algorithm]:
    return [TokenBucket(rate, burst=MAX_AMOUNT), LeakyBucket(rate, queue=MAX_AMOUNT - 1)]
