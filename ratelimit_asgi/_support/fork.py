"""Resets per-process state in the child of a fork."""

import os
from collections.abc import Callable

_callbacks: list[Callable[[], object]] = []


def call_after_fork[F: Callable[[], object]](callback: F) -> F:
    """Register `callback` to run in the child after each fork, and return it.

    Callbacks run in order of registration, so those of lower layers run first.
    """
    _callbacks.append(callback)
    return callback


def _run_callbacks() -> None:
    for callback in _callbacks:
        callback()


if os.name == "posix":
    os.register_at_fork(after_in_child=_run_callbacks)
