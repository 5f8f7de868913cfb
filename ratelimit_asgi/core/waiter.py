"""Queues this process's waiters for one counter, so that only the first polls the store."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from typing import Self

from ratelimit_asgi._support.wait_queue import WaitQueue

_queues: defaultdict[Hashable, WaitQueue[Waiter]] = defaultdict(WaitQueue)
_lock = threading.RLock()


class Waiter:
    """A position in the queue `queue_key`, held for the duration of a `with` block.

    A queue may span threads and event loops. A lower `ticket` goes first. `cost` is the number
    of units that the waiter needs.
    """

    def __init__(self, queue_key: Hashable, ticket: int = 0, cost: int = 1) -> None:
        self._queue_key, self._ticket, self._cost = queue_key, ticket, cost
        self.surplus: int | None = None
        """Set if it may poll before it is first: the units that will remain after its own."""
        self._loop = asyncio.get_running_loop()
        self._wakeup = asyncio.Event()

    def __enter__(self) -> Self:
        with _lock:
            _queues[self._queue_key].add(self, self._ticket)
        return self

    def __exit__(self, *exc_info: object) -> None:
        with _lock:
            was_first = self.is_first
            _queues[self._queue_key].discard(self)
            if not _queues[self._queue_key]:
                del _queues[self._queue_key]
        if was_first:
            wake_first_waiter(self._queue_key)

    @property
    def is_first(self) -> bool:
        """Whether this waiter is at the head of its queue."""
        return get_first_waiter(self._queue_key) is self

    def wake_next(self, remaining: int) -> None:
        """Let the following waiter poll at once, if its cost is within `remaining` units."""
        with _lock:
            successor = _queues[self._queue_key].get_next(self)
            if successor is not None and successor._cost <= remaining:
                successor.surplus = remaining - successor._cost
                successor.wake()

    async def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or until `wake` is called."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wakeup.wait()
        self._wakeup.clear()

    def wake(self) -> None:
        """End the current or next `sleep`. This may be called from any thread."""
        with suppress(RuntimeError):  # The waiter's event loop has closed.
            self._loop.call_soon_threadsafe(self._wakeup.set)


def get_first_waiter(queue_key: Hashable) -> Waiter | None:
    """Return the head of the queue `queue_key`, or `None` if it has no waiters."""
    with _lock:
        return _queues[queue_key].get_first() if queue_key in _queues else None


def wake_first_waiter(queue_key: Hashable) -> None:
    """Wake the head of the queue `queue_key`, if there is one."""
    if _queues and (waiter := get_first_waiter(queue_key)):
        waiter.wake()
