"""The throughput bounds that all window algorithms share."""

from typing import ClassVar, override

from .base import Algorithm


class Window(Algorithm):
    """An algorithm that admits at most `amount` units per window of `period` microseconds."""

    partial_window_count: ClassVar[int] = 1
    """The extra windows that an interval can overlap: 1 with fixed boundaries, else 0."""

    @property
    def max_window_duration(self) -> int:
        """The duration of the longest window, in microseconds."""
        return self.period

    @override
    def get_max_hits(self, duration: int, cost: int) -> int:
        period_count = -(-duration // self.period)
        return self.capacity // cost * (period_count + self.partial_window_count)

    @override
    def get_max_burst(self, cost: int) -> int:
        return self.get_max_hits(self.period, cost)

    @override
    def is_unreachable_behind(self, outer: Algorithm, *, outer_cost: int, cost: int) -> bool:
        max_hits = outer.get_max_hits(self.max_window_duration, outer_cost)
        return max_hits is not None and max_hits * cost < self.amount
