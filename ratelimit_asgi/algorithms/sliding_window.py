"""Two counters that approximate a rolling window."""

from typing import override

from .base import NEVER, EntryReader, Result, State, read_lua_source
from .window import Window


class SlidingWindow(Window):
    """Counts the current window, plus the previous one weighted by the time left in the current.

    It smooths window boundaries in constant memory, but assumes that the previous window's hits
    were evenly spaced. The state is (updated_at, previous, current); the last two count units.
    """

    kind = "sliding-window"
    lua = read_lua_source("sliding_window")

    @override
    def take(self, state: State | None, now: int, cost: int, entry: EntryReader) -> Result:
        amount, period = self.amount, self.period
        updated_at, previous, current = state or (now, 0, 0)
        if now > updated_at:
            if elapsed_periods := now // period - updated_at // period:
                previous, current = current if elapsed_periods == 1 else 0, 0
            updated_at = now
        window_end = updated_at - updated_at % period + period
        # The two negations round the weighted count up.
        used = -(previous * (updated_at - window_end) // period) + current + cost
        wait = 0
        if self.never_admits(cost):
            wait = NEVER
        elif used > amount:
            wait = self._get_decayed_at(amount - cost, previous, current, window_end) - now
        current += cost
        refill = self._get_decayed_at(used - 1, previous, current, window_end) - now if used else 0
        expires = window_end + period if current else window_end if previous else now
        outcome = wait, max(amount - used, 0), refill, expires, updated_at, 0
        return outcome, (updated_at, previous, current), None

    @override
    def refund(
        self, state: State | None, now: int, cost: int, entry: EntryReader, receipt: int
    ) -> Result:
        if state:
            updated_at, previous, current = state
            elapsed_periods = updated_at // self.period - receipt // self.period
            if elapsed_periods == 0:
                state = updated_at, previous, max(current - cost, 0)
            elif elapsed_periods == 1:
                state = updated_at, max(previous - cost, 0), current
        return self.take(state, now, 0, entry)

    def _get_decayed_at(self, target: int, previous: int, current: int, window_end: int) -> int:
        """Return the Unix time at which the weighted count, which exceeds `target`, falls to it."""
        if current <= target:
            return window_end - (target - current) * self.period // previous
        return window_end + self.period - target * self.period // current
