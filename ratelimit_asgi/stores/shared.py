"""A store in an LMDB file, shared by the processes on one host."""

import os
import time
from pathlib import Path

from ratelimit_asgi.algorithms import SECOND, Outcome

from .base import Store
from .database import Database, Transaction, open_database
from .eviction import MAX_KEYS, SAMPLE_SIZE, Eviction
from .memory import BOOT_TIME
from .records import create_evaluator, read_header, save_updates
from .steps import FORMAT, Keys, Step, get_record_keys

# Beyond the first million entries, every 64 count as one key toward `max_keys`.
_UNCOUNTED_ENTRY_COUNT = 2**20
_ENTRIES_PER_KEY = 64

# Everything is in one B-tree, with a record's entries directly after it, because a commit writes a
# path of pages for each tree that it changes. The reserved keys sort before every record.
_BOOT_TIME_KEY = b"\0boot"
_SCAN_POSITION_KEY = b"\0hand"
_RECORD_COUNT_KEY = b"\0keys"
_SNAPSHOT_PREFIX = b"\0notes:"
_SUCCESSOR = b"\1"
"""Sorts after the reserved keys or, appended to a record's key, after that record's entries."""

# A snapshot has a record's header, so that `read_header` returns its expiry.
_HEADER_BYTES = 16


class SharedStore(Store):
    """Holds up to `max_keys` keys for all processes that use `folder`, a local directory."""

    def __init__(self, folder: str | os.PathLike[str], max_keys: int = MAX_KEYS) -> None:
        self.folder = Path(folder).resolve()
        self._eviction = Eviction(max_keys)
        self._database: Database | None = None
        self._boot_time = 0
        # Reused, as the database runs one transaction at a time.
        self._records = _SharedRecords()
        self._evaluator = create_evaluator(self._records)

    def run(self, steps: tuple[Step, ...], keys: Keys, now: int | None) -> list[Outcome]:
        if (database := self._database) is None or database.is_inherited:
            database = self._get_database()
        return database.run_transaction(self._run_check, steps, keys, now)

    async def post(self, namespace: str, worker_id: str, snapshot: str, ttl: float) -> None:
        now = time.time_ns() // 1000
        key = _SNAPSHOT_PREFIX + f"{namespace}\0{worker_id}".encode()
        header = (now + int(ttl * SECOND)).to_bytes(_HEADER_BYTES, "little")

        def write_snapshot(transaction: Transaction) -> None:
            transaction.put(key, header + snapshot.encode())
            for stored_key, value in _scan_prefix(transaction, _SNAPSHOT_PREFIX):
                if _is_expired(value, now):
                    transaction.delete(stored_key)

        self._get_database().run_transaction(write_snapshot)

    async def read(self, namespace: str) -> list[str]:
        now = time.time_ns() // 1000
        prefix = _SNAPSHOT_PREFIX + f"{namespace}\0".encode()
        items = self._get_database().run_transaction(_scan_prefix, prefix)
        return [value[_HEADER_BYTES:].decode() for _, value in items if not _is_expired(value, now)]

    def __len__(self) -> int:
        return self._get_database().run_transaction(_get_size)

    def __str__(self) -> str:
        return f"the shared store in {self.folder}"

    def _get_database(self) -> Database:
        if self._database is None or self._database.is_inherited:
            database = open_database(self.folder / f"counts-{FORMAT}.lmdb")
            database.run_transaction(self._sync_boot_time)
            self._database = database
        return self._database

    def _run_check(
        self, transaction: Transaction, steps: tuple[Step, ...], keys: Keys, now: int | None
    ) -> list[Outcome]:
        records, eviction = self._records, self._eviction
        records.transaction, records.record_count = transaction, 0
        if now is None:
            now = self._boot_time + time.monotonic_ns() // 1000
            if now >= eviction.next_scan_time:
                self._sync_boot_time(transaction)
                now = self._boot_time + time.monotonic_ns() // 1000
        outcomes, updates = self._evaluator.evaluate_check(steps, keys, now)
        if updates:
            save_updates(records, updates)
        if now >= eviction.next_scan_time or (
            records.record_count
            and _get_size(transaction, records.record_count) > eviction.high_water_mark
        ):
            in_use = {key.encode() for key in get_record_keys(steps, keys)}
            records.evict_records(eviction, now, in_use)
        return outcomes

    def _sync_boot_time(self, transaction: Transaction) -> None:
        """Adopt the latest boot time of any process, so that all use the same clock."""
        # The latest is correct both after a reboot and after the wall clock is set back.
        self._boot_time = max(int(transaction.get(_BOOT_TIME_KEY, b"0")), BOOT_TIME)
        transaction.put(_BOOT_TIME_KEY, b"%d" % self._boot_time)


class _SharedRecords:
    """Implements `Records` on the current LMDB `transaction`."""

    __slots__ = ("record_count", "transaction")

    transaction: Transaction
    record_count: int
    """The number of records if this transaction has added one, and otherwise 0."""

    def get(self, key: str) -> bytes | None:
        return self.transaction.get(key.encode())

    def put(self, key: str, record: bytes, expires: int) -> None:
        if self.transaction.replace(key.encode(), record) is None:
            self.record_count = self._adjust_record_count(1)

    def get_entry(self, key: str, index: int) -> bytes | None:
        return self.transaction.get(_build_entry_key(key, index))

    def put_entry(self, key: str, index: int, entry: bytes | None) -> None:
        if entry is None:
            self.transaction.delete(_build_entry_key(key, index))
        else:
            self.transaction.put(_build_entry_key(key, index), entry)

    def clear_entries(self, key: str) -> None:
        for entry_key, _ in _scan_prefix(self.transaction, f"{key}\0".encode()):
            self.transaction.delete(entry_key)

    def evict_records(self, eviction: Eviction, now: int, in_use: set[bytes]) -> None:
        """Scan the next sample of records, and delete those that `eviction` selects."""
        position = self.transaction.get(_SCAN_POSITION_KEY, b"")
        cursor = self.transaction.cursor()
        sample: dict[bytes, bytes] = {}
        while len(sample) < SAMPLE_SIZE:
            found = cursor.set_range(position + _SUCCESSOR) or cursor.set_range(_SUCCESSOR)
            if not found or cursor.key() in sample:
                break
            position = cursor.key()
            sample[position] = cursor.value()
        self.transaction.put(_SCAN_POSITION_KEY, position)
        headers = [(key, *read_header(record)) for key, record in sample.items()]
        evicted = eviction.select_keys(headers, _get_size(self.transaction), now, in_use)
        for key in evicted:
            self.transaction.delete(key)
            self.clear_entries(key.decode())
        self._adjust_record_count(-len(evicted))

    def _adjust_record_count(self, change: int) -> int:
        record_count = int(self.transaction.get(_RECORD_COUNT_KEY, b"0")) + change
        self.transaction.put(_RECORD_COUNT_KEY, b"%d" % record_count)
        return record_count


def _get_size(transaction: Transaction, record_count: int = 0) -> int:
    """Return the record count or, if greater, the entry count converted to keys.

    A `record_count` of 0 is read from `transaction`.
    """
    record_count = record_count or int(transaction.get(_RECORD_COUNT_KEY, b"0"))
    entry_count: int = transaction.stat()["entries"] - record_count
    return max(record_count, (entry_count - _UNCOUNTED_ENTRY_COUNT) // _ENTRIES_PER_KEY)


def _scan_prefix(transaction: Transaction, prefix: bytes) -> list[tuple[bytes, bytes]]:
    """Return the (key, value) pairs whose keys start with `prefix`."""
    cursor = transaction.cursor()
    items = []
    if cursor.set_range(prefix):
        for key, value in cursor:
            if not key.startswith(prefix):
                break
            items.append((key, value))
    return items


def _is_expired(value: bytes, now: int) -> bool:
    expires, _ = read_header(value)
    return expires <= now


def _build_entry_key(key: str, index: int) -> bytes:
    return f"{key}\0{index}".encode()
