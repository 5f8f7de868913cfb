"""Reads the last hour's snapshots of every process that shares the store."""

import asyncio
import time
from typing import NamedTuple

from ratelimit_asgi.errors import StoreError

from .recorder import HISTORY_MINUTES, SnapshotBuffer
from .snapshot import Snapshot


class History(NamedTuple):
    """The last hour's statistics, summed over all workers."""

    snapshots: dict[int, Snapshot]
    """Keyed by minutes since the epoch, in ascending order."""
    error: str | None
    """Why the store could not be read or written. Unless `None`, the snapshots are incomplete."""


class _CacheEntry(NamedTuple):
    """A minute's `snapshot`, which must be read again at `expires`, in monotonic seconds."""

    snapshot: Snapshot
    expires: float = 0


class HistoryReader:
    """Reads and caches the snapshots in the store to which `buffer` posts."""

    def __init__(self, buffer: SnapshotBuffer) -> None:
        self.buffer = buffer
        self._cache: dict[int, _CacheEntry] = {}
        self._lock = asyncio.Lock()

    async def read_history(self) -> History:
        """Flush the buffer, and return the history. This must run on the background event loop."""
        buffer = self.buffer
        await buffer.flush()
        async with self._lock:
            current_minute = buffer.get_minute()
            self._cache = {
                minute: self._cache.get(minute, _CacheEntry(Snapshot()))
                for minute in range(current_minute - HISTORY_MINUTES + 1, current_minute + 1)
            }
            error = await self._refresh_cache(current_minute) or buffer.post_error
            snapshots = {minute: entry.snapshot for minute, entry in self._cache.items()}
        # The cached sum may include part of an unsent snapshot, so use the larger of the two.
        for (minute, _), unsent in buffer.unsent_snapshots.copy().items():
            if minute in snapshots and unsent.check_count > snapshots[minute].check_count:
                snapshots[minute] = unsent
        return History(snapshots, error)

    async def _refresh_cache(self, current_minute: int) -> str | None:
        """Read the expired entries again. Return the store's error, or `None` on success."""
        handle, start_time = self.buffer.handle, time.monotonic()
        if outage := handle.outage:
            return str(outage.error)
        minutes = [minute for minute, entry in self._cache.items() if entry.expires <= start_time]
        namespaces = map(self.buffer.get_namespace, minutes)
        try:
            replies = await asyncio.gather(*map(handle.store.read, namespaces))
        except StoreError as error:
            return str(error)
        for minute, texts in zip(minutes, replies, strict=True):
            snapshot = Snapshot.merge(map(Snapshot.deserialize, texts)).trim_refusals()
            # A past minute changes only if a worker posts late, so its TTL grows with its age.
            ttl_seconds = current_minute - minute - 1
            self._cache[minute] = _CacheEntry(snapshot, start_time + ttl_seconds)
        return None
