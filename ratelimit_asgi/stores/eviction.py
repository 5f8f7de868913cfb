"""Bounds the size of a local store, by scanning a sample of its records at a time."""

from collections.abc import Container, Sequence
from operator import itemgetter

from ratelimit_asgi.algorithms import SECOND
from ratelimit_asgi.algorithms.rates import require_integer

from .evaluator import EXHAUSTED, HAS_REMAINING

MAX_KEYS = 512_000
"""The default size, at which half a million unexpired keys fit without eviction."""
SAMPLE_SIZE = 128
"""The records per scan. Each scan continues from the previous one, and wraps around."""

_IDLE_SCAN_INTERVAL = SECOND
_EXPIRED = HAS_REMAINING - 1
"""The rank of an expired record, which is below every stored rank."""


class Eviction:
    """Decides when a store of at most `max_keys` records scans, and which records it evicts."""

    def __init__(self, max_keys: int) -> None:
        self.max_keys = require_integer(max_keys, "max_keys", minimum=1)
        # Near `max_keys`, each new key triggers a scan. The thresholds are one full cycle of scans
        # apart, so a rank is evicted only after the entire store was searched for a lower one.
        scans_per_cycle = -(-self.max_keys // SAMPLE_SIZE) if self.max_keys > SAMPLE_SIZE else 0
        self._threshold_by_rank = {
            rank: self.max_keys - cycle_count * scans_per_cycle
            for rank, cycle_count in [(_EXPIRED, 3), (HAS_REMAINING, 2), (EXHAUSTED, 1)]
        }
        # In a large store, one scan evicts enough records for many new keys.
        self._batch_size = min(SAMPLE_SIZE // 2, self.max_keys // 1000) + 1
        self.high_water_mark = self._threshold_by_rank[_EXPIRED]
        """The size above which the store must scan."""
        self.next_scan_time = 0
        """When the store must scan at any size, in Unix microseconds."""

    def select_keys[K](
        self, sample: Sequence[tuple[K, int, int]], size: int, now: int, in_use: Container[K] = ()
    ) -> list[K]:
        """Return the keys to evict from `sample`, each record's key, expiry and rank.

        `size` is the store's record count, and `now` is Unix time in microseconds. Keys `in_use`
        by the current check are evicted last, or a new client might never be counted.
        """
        evicted = [key for key, expires, _ in sample if expires <= now]
        has_expired_backlog = len(evicted) > len(sample) // 4
        self.next_scan_time = now if has_expired_backlog else now + _IDLE_SCAN_INTERVAL

        size_after_expiry = size - len(evicted)
        thresholds = self._threshold_by_rank
        max_rank = max(
            [rank for rank, threshold in thresholds.items() if size_after_expiry > threshold],
            default=_EXPIRED,
        )
        found_lower_rank = bool(evicted)
        if max_rank != _EXPIRED:
            candidates = [
                ((key in in_use, rank, expires), key)
                for key, expires, rank in sample
                if expires > now
            ]
            candidates.sort(key=itemgetter(0))
            ranks = [
                rank
                for (is_in_use, rank, _), _ in candidates[: self._batch_size]
                if not is_in_use and rank <= max_rank
            ]
            lowest_rank = min(ranks, default=max_rank)
            found_lower_rank |= lowest_rank < max_rank
            eviction_count = max(ranks.count(lowest_rank), size_after_expiry - self.max_keys)
            evicted += [key for _, key in candidates[:eviction_count]]

        # While scans find lower ranks, keep scanning, so that those records are evicted first.
        threshold = thresholds[_EXPIRED if found_lower_rank else max_rank]
        self.high_water_mark = min(max(threshold, size - len(evicted)), self.max_keys)
        return evicted
