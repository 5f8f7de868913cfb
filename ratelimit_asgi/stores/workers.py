"""Provides a directory that is private to the workers of one server run."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
lazy import fcntl

from ratelimit_asgi._support.introspection import get_server_run_token
from ratelimit_asgi.errors import StoreError

from .steps import compute_digest


def get_run_directory() -> Path | None:
    """Return the directory that this worker shares with the server's other workers.

    Return `None` if this process is not a worker. Raise `StoreError` if no directory is usable.
    """
    token = get_server_run_token()
    if token is None:
        return None
    if os.name != "posix":
        raise StoreError("workers share a store automatically only on POSIX; use a shared:// URL")
    errors = []
    # In a container with a read-only root, /dev/shm is often the only writable directory.
    for get_temp_directory in (tempfile.gettempdir, lambda: "/dev/shm"):
        try:
            run_name = f"{os.getppid()}-{compute_digest(token)}"
            return _create_run_directory(get_temp_directory(), run_name)
        except OSError as error:
            errors.append(error)
    raise StoreError(f"{errors[0]}; set TMPDIR to a writable directory")


@cache
def _create_run_directory(temp_directory: str, run_name: str) -> Path:
    """Create and lock the directory of `run_name`, and delete those of runs that have ended."""
    user_directory = Path(temp_directory, f"ratelimit-asgi-{os.getuid()}")
    user_directory.mkdir(0o700, exist_ok=True)
    status = user_directory.lstat()
    if status.st_uid != os.getuid() or status.st_mode & ~stat.S_ISGID != stat.S_IFDIR | 0o700:
        raise PermissionError(f"{user_directory} must be a directory of this user, with mode 0700")
    run_directory = user_directory / run_name
    run_directory.mkdir(0o700, exist_ok=True)
    # The lock lasts until this process exits. It marks the run as active, also to other containers.
    fcntl.flock(os.open(run_directory, os.O_RDONLY), fcntl.LOCK_SH)
    for directory in user_directory.iterdir():
        with suppress(OSError, ValueError):
            if directory != run_directory and not _is_parent_running(directory):
                _remove_unless_locked(directory)
    return run_directory


def _is_parent_running(run_directory: Path) -> bool:
    """Return whether the parent process of another run's workers is still running."""
    pid_text, _, _ = run_directory.name.partition("-")
    parent_pid = int(pid_text)
    try:
        os.kill(parent_pid, 0)
    except ProcessLookupError, PermissionError:
        return False
    # In a container, the parent of every run has the same PID.
    return parent_pid != os.getppid()


def _remove_unless_locked(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(directory)
    finally:
        os.close(descriptor)
