"""One counter that resets at the end of its window, and the ban that is built on it."""

from datetime import timedelta
from typing import override

from .base import NEVER, EntryReader, Result, State, read_lua_source
from .rates import format_duration, parse_duration
from .window import Window


class FixedWindow(Window):
    """Counts units in a window that starts at a key's first admitted hit.

    It is the simplest algorithm, but admits up to twice the amount around a window boundary.
    The state is (window_start, window_end, used).
    """

    kind = "fixed-window"
    lua = read_lua_source("fixed_window")

    def get_window_end(self, window_start: int) -> int:
        """Return the end of the window that starts at `window_start`, in Unix microseconds."""
        return window_start + self.period

    @override
    def take(self, state: State | None, now: int, cost: int, entry: EntryReader) -> Result:
        window_start, window_end, used = state or (now, self.get_window_end(now), 0)
        used += cost
        refill = window_end - now
        wait = NEVER if self.never_admits(cost) else refill if used > self.amount else 0
        expires = window_end if used else now
        outcome = wait, max(self.amount - used, 0), refill, expires, max(now, window_start), 0
        return outcome, (window_start, window_end, used), None

    @override
    def refund(
        self, state: State | None, now: int, cost: int, entry: EntryReader, receipt: int
    ) -> Result:
        if state:
            window_start, window_end, used = state
            if receipt >= window_start:
                state = window_start, window_end, max(used - cost, 0)
        return self.take(state, now, 0, entry)


class Ban(FixedWindow):
    """A window of `duration` with a capacity of 1. A charge starts the ban; none extends it."""

    kind = "ban"
    refusal_type = "banned"
    pinned = True
    is_ban = True

    def __init__(self, duration: str | timedelta) -> None:
        self.amount = self.capacity = 1
        self.period = parse_duration(duration)

    @property
    @override
    def identity(self) -> str:
        # The period is omitted, so that the rule name is enough to remove a ban.
        return self.kind

    def __str__(self) -> str:
        return f"ban of {format_duration(self.period)}"
