"""Finds the most frequent items of an unbounded stream, in bounded memory."""

from collections.abc import Hashable
from heapq import nlargest
from operator import itemgetter, sub


class HeavyHitters[T: Hashable]:
    """The Space-Saving algorithm with batched eviction. It tracks at most `2 * size` items.

    An item that makes up more than 1 in `size` of the stream is kept. A count is never too high,
    and is exact for an item that was never evicted.
    """

    def __init__(self, size: int = 4096) -> None:
        self._size = size
        self._scores: dict[T, int] = {}
        # A new item may have been evicted before, so it starts at the highest evicted score.
        self._max_evicted_score = 0
        self._initial_scores: dict[T, int] = {}

    def add_item(self, item: T) -> None:
        """Count one occurrence of `item`."""
        score = self._scores.get(item)
        if score is None:
            if len(self._scores) >= 2 * self._size:
                self._evict_items()
            score = self._initial_scores[item] = self._max_evicted_score
        self._scores[item] = score + 1

    def get_most_common(self, item_count: int) -> list[tuple[T, int]]:
        """Return up to `item_count` (item, count) pairs, in descending order of count."""
        # Both dicts have the same order, which saves a lookup for each item.
        counts = map(sub, self._scores.values(), self._initial_scores.values(), strict=True)
        return nlargest(item_count, zip(self._scores, counts, strict=True), key=itemgetter(1))

    def __len__(self) -> int:
        return len(self._scores)

    def _evict_items(self) -> None:
        self._max_evicted_score = threshold = sorted(self._scores.values())[self._size - 1]
        self._scores = {item: score for item, score in self._scores.items() if score > threshold}
        self._initial_scores = {item: self._initial_scores[item] for item in self._scores}
