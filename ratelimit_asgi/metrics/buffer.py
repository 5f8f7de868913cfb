"""Buffers a process's decision counts, and flushes them on the background event loop."""

import asyncio
import atexit
import threading
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from concurrent.futures import wait
from typing import NamedTuple
from weakref import WeakSet

from ratelimit_asgi._support.background import run_in_background
from ratelimit_asgi._support.fork import call_after_fork
from ratelimit_asgi.core.events import Decided
from ratelimit_asgi.stores.steps import Policy

from .labels import CheckSummary, DecisionLabels, summarize_result

_FLUSH_DELAY_SECONDS = 1
_EXIT_TIMEOUT_SECONDS = 2


class DecisionCounts(NamedTuple):
    """The contents of a `DecisionBuffer`."""

    check_count: int
    request_count: int
    """The checks that were the first of their request."""
    decisions: Counter[DecisionLabels]
    policies: list[Policy]
    """The policies in those checks, possibly with duplicates."""


class DecisionBuffer(ABC):
    """Counts checks by their labels until `flush` publishes them to the other workers.

    No request waits for a flush, and an idle process runs no timer. A fork empties the child's
    buffer, because the parent publishes those counts.
    """

    def __init__(self) -> None:
        self._reset_state()
        _buffers.add(self)

    def _reset_state(self) -> None:
        """Initialize the per-process state. A subclass extends this with its own."""
        self._lock = threading.RLock()
        self._check_counts: defaultdict[CheckSummary, int] = defaultdict(int)
        self._repeat_count = 0
        self._is_flush_scheduled = False

    @abstractmethod
    async def flush(self) -> None:
        """Publish the buffered counts. This must run on the background event loop."""

    def schedule_flush(self) -> None:
        """Ensure that `flush` is called within a second, or at exit if that is earlier."""
        with self._lock:
            if self._is_flush_scheduled:
                return
            self._is_flush_scheduled = True
        _pending_buffers.append(self)
        future = run_in_background(self._flush_after_delay())
        future.add_done_callback(lambda _: _pending_buffers.remove(self))

    def _count_decision(self, event: Decided) -> CheckSummary:
        """Count `event`, and return its summary. The caller must hold `_lock`."""
        summary = summarize_result(event.result)
        self._check_counts[summary] += 1
        self._repeat_count += event.repeat
        return summary

    def _drain_counts(self) -> DecisionCounts:
        """Remove and return the buffered counts."""
        with self._lock:
            check_counts, self._check_counts = self._check_counts, defaultdict(int)
            repeat_count, self._repeat_count = self._repeat_count, 0
        decisions: Counter[DecisionLabels] = Counter()
        for summary, count in check_counts.items():
            for labels in summary.labels:
                decisions[labels] += count
        check_count = sum(check_counts.values())
        policies = [policy for summary in check_counts for policy in summary.policies]
        return DecisionCounts(check_count, check_count - repeat_count, decisions, policies)

    async def _flush_after_delay(self) -> None:
        await asyncio.sleep(_FLUSH_DELAY_SECONDS)
        self._is_flush_scheduled = False
        await self.flush()


_buffers: WeakSet[DecisionBuffer] = WeakSet()
_pending_buffers: list[DecisionBuffer] = []
"""One item for each scheduled flush that has not finished."""


@atexit.register
def _flush_pending_buffers() -> None:
    # A server may replace a worker after a number of requests, before its first flush is due.
    futures = [run_in_background(buffer.flush()) for buffer in _pending_buffers.copy()]
    wait(futures, _EXIT_TIMEOUT_SECONDS)


@call_after_fork
def _reset_buffers() -> None:
    _pending_buffers.clear()
    for buffer in _buffers:
        buffer._reset_state()
