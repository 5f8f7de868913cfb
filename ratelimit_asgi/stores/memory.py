"""A store in this process's memory."""

import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import monotonic_ns, time_ns
from typing import Final

from ratelimit_asgi.algorithms import WAIT, Outcome, State

from .base import Store
from .evaluator import UPDATE_OUTCOME, CheckEvaluator, Record, Update
from .eviction import MAX_KEYS, SAMPLE_SIZE, Eviction
from .records import pack_entry, unpack_entry
from .steps import Keys, Step, get_record_keys

BOOT_TIME = (time_ns() - monotonic_ns()) // 1000
"""The monotonic clock's origin in Unix microseconds. Setting the wall clock does not change it."""

_ENTRIES: Final = 3
# A tuple is faster to store, but a long log takes a third less memory as bytes.
_MAX_UNPACKED_ENTRY_COUNT = 8


class MemoryStore(Store):
    """Holds up to `max_keys` keys, for any number of threads and event loops."""

    def __init__(self, max_keys: int = MAX_KEYS) -> None:
        self._eviction = Eviction(max_keys)
        self._records: dict[str, Record] = {}
        # Holds each key once, because a dict cannot be scanned incrementally while it changes.
        self._eviction_ring: deque[str] = deque()
        # An expired record's entries are dropped with it, when it is replaced.
        self._evaluator = CheckEvaluator(
            self._records.get, partial(_get_entry, self._records), clear_entries=lambda key: None
        )
        self._lock = threading.Lock()

    def run(self, steps: tuple[Step, ...], keys: Keys, now: int | None) -> list[Outcome]:
        self._lock.acquire()  # `with` costs twice as much.
        try:
            if now is None:
                now = BOOT_TIME + monotonic_ns() // 1000
            updates: Sequence[Update]
            if len(steps) == 1:
                # `evaluate_check` without its loop, which is 3% of the cost of a route's limit.
                update = self._evaluator.evaluate_step(step := steps[0], keys[0], now)
                outcomes, updates = [outcome := update[UPDATE_OUTCOME]], (update,)
                if outcome[WAIT] or not step.adds_usage:
                    updates = self._evaluator.revise_updates(steps, outcomes, updates, now)
            else:
                outcomes, updates = self._evaluator.evaluate_check(steps, keys, now)
            for _, key, record, expires, rank, state, writes in updates:
                if record is None and key not in self._records:
                    self._add_key(key)
                entries = record and record[_ENTRIES]
                if writes:
                    entries = {} if entries is None else entries
                    for index in writes:
                        if (entry := writes[index]) is None:
                            entries.pop(index, None)
                        elif len(entries) < _MAX_UNPACKED_ENTRY_COUNT:
                            entries[index] = entry
                        else:
                            entries[index] = pack_entry(entry)
                self._records[key] = expires, rank, state, entries
            if now >= self._eviction.next_scan_time:
                self._evict_records(now, get_record_keys(steps, keys))
            return outcomes
        finally:
            self._lock.release()

    def __len__(self) -> int:
        return len(self._records)

    def __str__(self) -> str:
        return "this process's memory"

    def _add_key(self, key: str) -> None:
        self._eviction_ring.append(key)
        if len(self._eviction_ring) > self._eviction.high_water_mark:
            self._eviction.next_scan_time = 0

    def _evict_records(self, now: int, in_use: set[str]) -> None:
        """Scan the next sample of the ring, and delete the records that `Eviction` selects."""
        size = len(self._eviction_ring)
        sample: list[tuple[str, int, int]] = []
        while self._eviction_ring and len(sample) < SAMPLE_SIZE:
            expires, rank, _, _ = self._records[key := self._eviction_ring.popleft()]
            sample.append((key, expires, rank))
        for key in self._eviction.select_keys(sample, size, now, in_use):
            del self._records[key]
        self._eviction_ring.extend([key for key, _, _ in sample if key in self._records])


def _get_entry(records: dict[str, Record], key: str, index: int) -> State | None:
    entries = records[key][_ENTRIES] if key in records else None
    entry = None if entries is None else entries.get(index)
    return unpack_entry(entry) if isinstance(entry, bytes) else entry
