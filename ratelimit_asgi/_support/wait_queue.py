"""The order in which waiters are served."""

from bisect import bisect_left, insort
from collections.abc import Hashable
from itertools import count


class WaitQueue[T: Hashable]:
    """Waiters ordered by ticket, and first in, first out among equal tickets.

    It is not thread-safe and wakes nobody: its owner holds a lock and signals the waiters.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, T]] = []
        self._sort_keys: dict[T, tuple[int, int]] = {}
        self._sequence_numbers = count()

    def add(self, waiter: T, ticket: int = 0) -> None:
        """Insert a new `waiter` after those with a lower or equal `ticket`."""
        sort_key = self._sort_keys[waiter] = ticket, next(self._sequence_numbers)
        insort(self._entries, (*sort_key, waiter))

    def discard(self, waiter: T) -> None:
        """Remove `waiter` if it is in the queue."""
        if waiter in self._sort_keys:
            del self._entries[bisect_left(self._entries, self._sort_keys.pop(waiter))]

    def get_first(self) -> T | None:
        """Return the waiter at the head, or `None` if the queue is empty."""
        return self._get_waiter(0)

    def get_next(self, waiter: T) -> T | None:
        """Return the waiter that follows `waiter`, or `None` if it is the last."""
        return self._get_waiter(bisect_left(self._entries, self._sort_keys[waiter]) + 1)

    def __len__(self) -> int:
        return len(self._entries)

    def _get_waiter(self, index: int) -> T | None:
        if index >= len(self._entries):
            return None
        _, _, waiter = self._entries[index]
        return waiter
