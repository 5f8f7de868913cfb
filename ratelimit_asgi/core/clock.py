"""A limiter's time source."""

import math
import time
from collections.abc import Callable

from ratelimit_asgi.algorithms import SECOND
from ratelimit_asgi.stores.memory import BOOT_TIME

type ClockFunction = Callable[[], float]
"""Returns Unix time in seconds."""

_MANUAL_CLOCK_POLL_SECONDS = 0.01


class Clock:
    """Reads the user's clock `function` or, if that is `None`, the system's monotonic clock."""

    __slots__ = ("_function", "is_manual", "max_sleep")

    def __init__(self, function: ClockFunction | None) -> None:
        self._function = function
        self.is_manual = function is not None
        """Whether the user supplied the clock. It then overrides the store's, and may jump."""
        self.max_sleep = _MANUAL_CLOCK_POLL_SECONDS if self.is_manual else math.inf
        """The longest sleep, in seconds, after which a waiter must read the clock again."""

    def get_time(self) -> int:
        """Return Unix time in microseconds."""
        if self._function is None:
            return BOOT_TIME + time.monotonic_ns() // 1000
        return round(self._function() * SECOND)


class Stopwatch:
    """Measures a wait from the moment of its creation."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._real_start, self._clock_start = time.monotonic(), clock.get_time()

    def get_elapsed(self) -> float:
        """Return the seconds elapsed in real time or on the clock, whichever is greater."""
        on_clock = (self._clock.get_time() - self._clock_start) / SECOND
        return max(time.monotonic() - self._real_start, on_clock)
