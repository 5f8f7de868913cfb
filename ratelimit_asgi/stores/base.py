"""The interface of a store."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import cached_property
from inspect import iscoroutinefunction
from typing import cast

from ratelimit_asgi.algorithms import Outcome
from ratelimit_asgi.errors import StoreError

from .deadline import CONNECT_ITERATIONS, Deadline
from .steps import Keys, Step

type Reply = list[Outcome] | Awaitable[list[Outcome]]
"""One outcome per step: a list from a synchronous store, or else an awaitable."""

type Runner = Callable[[tuple[Step, ...], Keys, int | None], Reply]
"""A function with the signature of `Store.run`."""


class Store(ABC):
    """Keeps counters. A subclass implements `run`, usually by calling `run_pass`."""

    @abstractmethod
    def run(self, steps: tuple[Step, ...], keys: Keys, now: int | None) -> Reply:
        """Execute one check atomically, each step on its key, and return one outcome per step.

        `now` is Unix time in microseconds, or `None` for the store's own clock. This may be
        `async`, and may be called from any thread or event loop. Raise `StoreError` for an outage.
        """

    def create_runner(self, timeout: float) -> Runner:
        """Return a version of `run` that raises `StoreError` after `timeout` seconds.

        A synchronous `run` cannot be interrupted, and is returned unchanged.
        """
        if not iscoroutinefunction(self.run):
            return self.run

        async def run(steps: tuple[Step, ...], keys: Keys, now: int | None) -> list[Outcome]:
            timeout_scope = asyncio.timeout(None)
            deadline = Deadline(timeout, lambda: timeout_scope.reschedule(0))
            try:
                async with timeout_scope:
                    deadline.restart(CONNECT_ITERATIONS)
                    return await cast(Awaitable[list[Outcome]], self.run(steps, keys, now))
            except TimeoutError:
                raise StoreError(f"no reply within {timeout} s") from None
            finally:
                deadline.cancel()

        return run

    async def post(self, namespace: str, worker_id: str, snapshot: str, ttl: float) -> None:
        """Replace the snapshot of `worker_id` in `namespace`. Keep it for at least `ttl` seconds.

        Snapshots let the processes that share a store aggregate their statistics. This default
        implementation keeps them in the current process.
        """
        now = time.monotonic()
        # Copy on write, because another thread may be reading.
        snapshots = {
            key: (expires, text)
            for key, (expires, text) in self._snapshots.items()
            if expires > now
        }
        snapshots[namespace, worker_id] = now + ttl, snapshot
        self._snapshots = snapshots

    async def read(self, namespace: str) -> list[str]:
        """Return each worker's latest snapshot in `namespace`, in any order."""
        now = time.monotonic()
        return [
            snapshot
            for (snapshot_namespace, _), (expires, snapshot) in self._snapshots.items()
            if snapshot_namespace == namespace and expires > now
        ]

    # A property, because a subclass need not call `super().__init__`.
    @cached_property
    def _snapshots(self) -> dict[tuple[str, str], tuple[float, str]]:
        """Maps (namespace, worker ID) to (expiry in monotonic seconds, snapshot)."""
        return {}

    def __str__(self) -> str:
        """Return the store's location, for logs. It must not include a password."""
        return type(self).__name__
