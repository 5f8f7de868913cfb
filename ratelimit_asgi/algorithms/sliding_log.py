"""A log of hits: the only algorithm that holds the limit in every interval of one period."""

from typing import override

from .base import NEVER, EntryReader, EntryWrites, Result, State, read_lua_source
from .window import Window

# Running totals wrap around, so that those of a key that never expires stay exact in Lua.
_TOTAL_MODULUS = 2**52
_TOTAL_MASK = _TOTAL_MODULUS - 1  # `& _TOTAL_MASK` is `% _TOTAL_MODULUS`, but faster.
_MAX_ROLLING_ENTRY_COUNT = 100


class SlidingLog(Window):
    """Exact at any amount, but stores one entry per hit."""

    # An entry is (timestamp, offset). Its offset is the running total of units before it, so the
    # units from any entry onwards are `total - offset`. The indexes run from `first` to `last`.
    # The oldest and the newest entry are part of the state, so most hits read no other entry:
    # (first, last, oldest_at, oldest_offset, newest_at, newest_offset, total).

    kind = "sliding-log"
    lua = read_lua_source("sliding_log")
    partial_window_count = 0
    resolution = 1
    """Hits in one interval of this many microseconds share an entry, with the latest timestamp."""

    @override
    def take(self, state: State | None, now: int, cost: int, entry: EntryReader) -> Result:
        period = self.period
        first, last, oldest_at, oldest_offset, newest_at, newest_offset, total = (
            (0, 0, now, 0, now, 0, 0) if state is None else state
        )
        timestamp = now if now > newest_at else newest_at  # The clock may have stepped back.
        writes: EntryWrites | None = None
        # This loop stops at the newest entry: if that had expired, so would the key.
        while (oldest_expiry := oldest_at + period) <= timestamp:
            first += 1
            if first == last:
                oldest_at, oldest_offset = newest_at, newest_offset
            else:
                oldest_at, oldest_offset = entry(first) or ()
                writes = writes or {}
                writes[first] = None

        wait, remaining = 0, self.amount - ((total - oldest_offset) & _TOTAL_MASK) - cost
        if remaining <= 0:
            if self.never_admits(cost):
                wait = NEVER
            elif remaining:
                # Binary search for the last entry that must expire. Each holds at least one unit.
                low, high, blocking_at = first, min(last, first - remaining - 1), oldest_at
                while low < high:
                    middle = (low + high + 1) // 2
                    middle_at, middle_offset = (
                        entry(middle) or () if middle < last else (newest_at, newest_offset)
                    )
                    if (total - middle_offset) % _TOTAL_MODULUS + cost > self.amount:
                        low, blocking_at = middle, middle_at
                    else:
                        high = middle - 1
                wait = blocking_at + period - now
            remaining = 0

        if cost:
            # Append an entry if the newest is from an earlier interval; otherwise add to it.
            if timestamp - timestamp % self.resolution > newest_at:
                if first < last:
                    writes = writes or {}
                    writes[last] = newest_at, newest_offset
                last, newest_offset = last + 1, total
            elif first == last:
                oldest_at, oldest_expiry = timestamp, timestamp + period
            newest_at, total = timestamp, (total + cost) & _TOTAL_MASK
        expires = newest_at + period if cost or state else now
        return (
            (wait, remaining, oldest_expiry - now, expires, timestamp, 0),
            (first, last, oldest_at, oldest_offset, newest_at, newest_offset, total),
            writes,
        )

    @override
    def refund(
        self, state: State | None, now: int, cost: int, entry: EntryReader, receipt: int
    ) -> Result:
        if state is None:
            return self.take(None, now, 0, entry)
        first, last, oldest_at, oldest_offset, newest_at, newest_offset, total = state
        log: dict[int, State] = {
            first: (oldest_at, oldest_offset),
            last: (newest_at, newest_offset),
        }
        # Scan backwards for the earliest entry that is not older than the receipt.
        charged_index, charged_at, charged_offset, next_offset = last + 1, 0, total, total
        for index in range(last, first - 1, -1):
            timestamp, offset = log[index] = log.get(index) or entry(index) or ()
            if timestamp < receipt:
                break
            next_offset = charged_offset
            charged_index, charged_at, charged_offset = index, timestamp, offset
        if charged_index > last or charged_at // self.resolution != receipt // self.resolution:
            return self.take(state, now, 0, entry)

        entry_units = (next_offset - charged_offset) % _TOTAL_MODULUS
        cost = min(cost, entry_units)
        # Remove an entry that becomes empty, or refunded hits could grow the log without bound.
        removed_count = int(cost == entry_units)
        for index in range(charged_index + 1, last + 1):
            timestamp, offset = log[index]
            log[index - removed_count] = timestamp, (offset - cost) % _TOTAL_MODULUS
        last, total = last - removed_count, (total - cost) % _TOTAL_MODULUS
        if last < first:
            return self.take(None, now, 0, entry)
        (oldest_at, oldest_offset), (newest_at, newest_offset) = log[first], log[last]
        remaining = max(self.amount - (total - oldest_offset) % _TOTAL_MODULUS, 0)
        return (
            (0, remaining, 0, newest_at + self.period, receipt, 0),
            (first, last, oldest_at, oldest_offset, newest_at, newest_offset, total),
            {index: log[index] if first < index < last else None for index in log},
        )

    @override
    def lua_arguments(self, now: int) -> tuple[int, ...]:
        return self.amount, self.period, self.resolution


class RollingWindow(SlidingLog):
    """The algorithm of a bare rate such as `100/minute`: a sliding log of bounded size.

    Above an amount of 100, hits in the same hundredth of the period share one entry.
    """

    kind = "rolling"
    is_bare_rate = True

    def __init__(self, rate: str) -> None:
        super().__init__(rate)
        is_exact = self.amount <= _MAX_ROLLING_ENTRY_COUNT
        self.resolution = 1 if is_exact else self.period // _MAX_ROLLING_ENTRY_COUNT

    def __str__(self) -> str:
        return self.rate
