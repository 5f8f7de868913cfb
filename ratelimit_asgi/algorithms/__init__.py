"""Rate limiting algorithms: pure steps on integer time, each with a Lua implementation."""

from .base import (
    DELAY,
    EXPIRES,
    NEVER,
    RECEIPT,
    REFILL,
    REMAINING,
    WAIT,
    Algorithm,
    EntryReader,
    Outcome,
    Result,
    State,
)
from .bucket import LeakyBucket, TokenBucket
from .concurrency import Concurrency
from .fixed_window import Ban, FixedWindow
from .limits import Limit, parse_limits
from .probes import build_probe_limits, parse_probe_limits
from .quota import Quota
from .rates import SECOND
from .sliding_log import RollingWindow, SlidingLog
from .sliding_window import SlidingWindow
from .text import format_limit, is_restorable, parse_limit, restore_limit

__all__ = [
    "DELAY",
    "EXPIRES",
    "NEVER",
    "RECEIPT",
    "REFILL",
    "REMAINING",
    "SECOND",
    "WAIT",
    "Algorithm",
    "Ban",
    "Concurrency",
    "EntryReader",
    "FixedWindow",
    "LeakyBucket",
    "Limit",
    "Outcome",
    "Quota",
    "Result",
    "RollingWindow",
    "SlidingLog",
    "SlidingWindow",
    "State",
    "TokenBucket",
    "build_probe_limits",
    "format_limit",
    "is_restorable",
    "parse_limit",
    "parse_limits",
    "parse_probe_limits",
    "restore_limit",
]
