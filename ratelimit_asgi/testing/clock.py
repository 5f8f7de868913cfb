"""A clock that tests advance explicitly."""

from collections.abc import Generator
from contextlib import contextmanager

from ratelimit_asgi.algorithms import SECOND
from ratelimit_asgi.core.engine import isolate_engines


class ManualClock:
    """Stays at `start` (Unix seconds) until advanced. It drives any store, including Redis."""

    def __init__(self, start: float = 1_800_000_000) -> None:
        self._microseconds = round(start * SECOND)

    def __call__(self) -> float:
        """Return Unix time in seconds."""
        return self._microseconds / SECOND

    def advance(self, seconds: float) -> None:
        """Move the clock forward by `seconds`, rounded to the microsecond."""
        self._microseconds += round(seconds * SECOND)


@contextmanager
def isolated() -> Generator[ManualClock]:
    """Give every limiter in the process an empty memory store, on the clock that this yields."""
    clock = ManualClock()
    with isolate_engines(clock):
        yield clock
