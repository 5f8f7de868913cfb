"""An LMDB file that any number of processes and threads write to, and that grows as needed."""

import os
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary
lazy import fcntl

lazy import lmdb

from ratelimit_asgi._support.fork import call_after_fork
from ratelimit_asgi.errors import StoreError

type Transaction = lmdb.Transaction[bytes]

# Writing through the memory map saves five system calls per commit. But writing to a page that a
# full disk cannot allocate kills the process, so the map covers only preallocated space.
_CAN_PREALLOCATE = hasattr(os, "posix_fallocate")
_CHUNK_BYTES = 2**20


class Database:
    """The LMDB environment at `path`. Get an instance from `open_database`."""

    def __init__(self, path: Path) -> None:
        self.is_inherited = False
        """Whether the process has forked since opening, which makes the environment unusable."""
        self._path = path
        self._lock = threading.Lock()
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        open_file = partial(
            lmdb.open,
            str(path),
            subdir=False,
            mode=0o600,
            sync=False,
            metasync=False,
            lib_version=0,
        )
        with self._preallocate(_CHUNK_BYTES, initialize=lambda: open_file().close()) as size:
            self._environment = open_file(map_size=size, writemap=_CAN_PREALLOCATE)

    def run_transaction[*A, T](self, function: Callable[[Transaction, *A], T], *arguments: *A) -> T:
        """Return `function(transaction, *arguments)`. If the file is full, grow it and retry.

        Reads use a write transaction too, because a killed reader would leave pages pinned.
        """
        self._lock.acquire()  # `with` costs twice as much.
        try:
            while True:
                try:
                    transaction = self._environment.begin(write=True)
                    try:
                        result = function(transaction, *arguments)
                    except BaseException:
                        transaction.abort()
                        raise
                    transaction.commit()
                    return result
                except lmdb.MapFullError, lmdb.MapResizedError:
                    self._grow_map()
        except (lmdb.Error, OSError) as error:
            raise StoreError(str(error)) from error
        finally:
            self._lock.release()

    def close(self) -> None:
        """Close the environment."""
        self._environment.close()

    def _grow_map(self) -> None:
        chunk_count = self._environment.info()["map_size"] // _CHUNK_BYTES
        with self._preallocate((chunk_count + chunk_count // 8 + 1) * _CHUNK_BYTES) as size:
            self._environment.set_mapsize(size)

    @contextmanager
    def _preallocate(
        self, min_size: int, initialize: Callable[[], None] | None = None
    ) -> Generator[int]:
        """Extend the file to at least `min_size` bytes, and yield the size to map.

        The file stays locked, because LMDB truncates it to the size that it maps. `initialize`
        is called first if the file is empty.
        """
        if not _CAN_PREALLOCATE:
            yield min_size
            return
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if initialize and not os.fstat(descriptor).st_size:
                initialize()
            size = os.fstat(descriptor).st_size
            if size < min_size:
                os.posix_fallocate(descriptor, size, min_size - size)
            yield max(size, min_size)
        finally:
            os.close(descriptor)


# The references are weak, so a file closes with the last store that uses it.
_databases: WeakValueDictionary[Path, Database] = WeakValueDictionary()
_databases_lock = threading.Lock()


def open_database(path: Path) -> Database:
    """Return this process's database at `path`. Raise `StoreError` if it cannot be opened.

    LMDB allows one environment per path and process, and none to be used across a fork.
    """
    with _databases_lock:
        database = _databases.get(path)
        if database is None or database.is_inherited:
            if database is not None:
                database.close()
            try:
                database = _databases[path] = Database(path)
            except (lmdb.Error, OSError) as error:
                raise StoreError(str(error)) from error
        return database


@call_after_fork
def _mark_databases_inherited() -> None:
    for database in _databases.values():
        database.is_inherited = True
