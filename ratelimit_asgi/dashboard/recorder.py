"""Counts this process's decisions per minute, and posts the snapshots to the store."""

import asyncio
from collections import Counter

from ratelimit_asgi._support.logger import logger
from ratelimit_asgi.algorithms import SECOND, WAIT
from ratelimit_asgi.core.check import Check
from ratelimit_asgi.core.engine import Engine, StoreHandle
from ratelimit_asgi.core.events import Decided, Event, Recovery
from ratelimit_asgi.core.result import Source
from ratelimit_asgi.errors import StoreError
from ratelimit_asgi.metrics.buffer import DecisionBuffer
from ratelimit_asgi.metrics.labels import summarize_admission
from ratelimit_asgi.stores.steps import FORMAT

from .minute_counters import MinuteCounters
from .snapshot import LAYOUT_VERSION, Snapshot

HISTORY_MINUTES = 60
_SNAPSHOT_TTL_SECONDS = (HISTORY_MINUTES + 1) * 60


def get_recorder(engine: Engine) -> Recorder:
    """Return the recorder that all dashboards of `engine` share, adding it at the first call."""
    for observer in engine.list_observers():
        if isinstance(recorder := getattr(observer, "__self__", None), Recorder):
            return recorder
    recorder = Recorder(engine)
    engine.add_observer(recorder.observe_event)
    return recorder


class Recorder:
    """Passes the events of `engine` to the buffer of the store that it currently uses."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._buffer = SnapshotBuffer(engine.get_store_handle(), engine.get_prefix())

    def get_buffer(self) -> SnapshotBuffer:
        """Return the current buffer. A fork or `isolated()` replaces it."""
        handle = self._engine.get_store_handle()
        if self._buffer.handle is not handle:
            self._buffer = SnapshotBuffer(handle, self._engine.get_prefix())
        return self._buffer

    def observe_event(self, event: Event) -> None:
        """Count `event`. An ordinary admission takes no lock and does not read the clock."""
        buffer = self._buffer
        if buffer.handle is not self._engine.get_store_handle():
            buffer = self.get_buffer()
        if type(event) is not Decided:
            if type(event) is Recovery:
                buffer.schedule_flush()
            return
        result = event.result
        # Comparing the source is faster than calling the property `degraded`.
        if result.allowed and result.source is Source.STORE and not event.repeat:
            # In an admitted check, a wait means that a shadow rule would have refused.
            for outcome in result.outcomes:
                if outcome[WAIT]:
                    break
            else:
                buffer.admitted_checks.append(result.check)
                if not buffer.is_minute_current:
                    buffer.update_minute()
                return
        buffer.record_decision(event)


class SnapshotBuffer(DecisionBuffer):
    """Posts one snapshot per minute to the store in `handle`, under the key `prefix`."""

    def __init__(self, handle: StoreHandle, prefix: str) -> None:
        self.handle = handle
        self._prefix = prefix
        super().__init__()

    def _reset_state(self) -> None:
        super()._reset_state()
        self.admitted_checks: list[Check] = []
        """Ordinary admissions that are not yet counted. Any thread may append without the lock."""
        self.is_minute_current = False
        """Whether a decision may skip `update_minute`. Each flush clears this."""
        self.unsent_snapshots: dict[tuple[int, str], Snapshot] = {}
        """Keyed by (minute, worker ID). Snapshots accumulate here during an outage."""
        self.post_error: str | None = None
        """The error of the last post, or `None` if it succeeded."""
        self._counters = MinuteCounters(-1)
        self._is_dirty = False
        self._post_lock = asyncio.Lock()

    def get_minute(self) -> int:
        """Return the limiter's time in minutes since the epoch."""
        return self.handle.clock.get_time() // (60 * SECOND)

    def get_namespace(self, minute: int) -> str:
        """Return the store's namespace for all workers' snapshots of `minute`."""
        return f"{self._prefix}:{FORMAT}:#dashboard-v{LAYOUT_VERSION}:{minute}"

    def update_minute(self) -> None:
        """Select the current minute's counters, and schedule their flush."""
        with self._lock:
            self.schedule_flush()
            if self._counters.minute != (minute := self.get_minute()):
                self._queue_snapshot()
                self._counters = MinuteCounters(minute)
            self._is_dirty = True
            # A manual clock can jump between two flushes.
            self.is_minute_current = not self.handle.clock.is_manual
            self._count_admitted_checks()

    def record_decision(self, event: Decided) -> None:
        """Count `event` in the current minute."""
        with self._lock:
            if not self.is_minute_current:
                self.update_minute()
            self._counters.add_result(event.result, self._count_decision(event))

    async def flush(self) -> None:
        with self._lock:
            self.is_minute_current = False
            if self._is_dirty:
                self._count_admitted_checks()
            self._queue_snapshot()
            self._is_dirty = False
        async with self._post_lock:
            for snapshot_id, snapshot in self.unsent_snapshots.copy().items():
                if self.handle.outage or not await self._post_snapshot(*snapshot_id, snapshot):
                    return
                with self._lock:
                    if self.unsent_snapshots.get(snapshot_id) is snapshot:
                        del self.unsent_snapshots[snapshot_id]

    def _count_admitted_checks(self) -> None:
        # Other threads may append between these two statements.
        checks = self.admitted_checks.copy()
        del self.admitted_checks[: len(checks)]
        for check, count in Counter(checks).items():
            self._check_counts[summarize_admission(check)] += count

    def _queue_snapshot(self) -> None:
        if self._is_dirty:
            counters, unsent = self._counters, self.unsent_snapshots
            counters.add_counts(self._drain_counts())
            unsent[counters.minute, counters.worker_id] = counters.build_snapshot()
            if len(unsent) > HISTORY_MINUTES:
                del unsent[next(iter(unsent))]

    async def _post_snapshot(self, minute: int, worker_id: str, snapshot: Snapshot) -> bool:
        """Post `snapshot`, and return whether the store accepted it."""
        namespace, text = self.get_namespace(minute), snapshot.serialize()
        try:
            await self.handle.store.post(namespace, worker_id, text, ttl=_SNAPSHOT_TTL_SECONDS)
        except StoreError as error:
            if self.post_error is None:
                logger.warning("Cannot post the dashboard's statistics to the store: %s", error)
            self.post_error = str(error)
            return False
        self.post_error = None
        return True
