"""The semaphore that enforces `concurrency=`."""

import threading

from ratelimit_asgi._support.wait_queue import WaitQueue
from ratelimit_asgi.client.runtime import Event, Runtime


class FairSemaphore:
    """A FIFO semaphore with `permit_count` permits, for either runtime.

    A permit is owned by a request ID, which makes `release` idempotent.
    """

    def __init__(self, permit_count: int, runtime: Runtime) -> None:
        self._permit_count = permit_count
        self._runtime = runtime
        self._lock = threading.Lock()
        self._owners: set[int] = set()
        self._queue = WaitQueue[int]()
        self._events: dict[int, Event] = {}  # one for each request in `_queue`

    def try_acquire(self, request_id: int) -> bool:
        """Acquire a permit if one is free, and return whether it was."""
        with self._lock:
            return self._grant_permit(request_id)

    async def acquire(self, request_id: int) -> None:
        """Wait for a permit. Call `release` afterwards, even if this raises."""
        with self._lock:
            if self._grant_permit(request_id):
                return
            event = self._events[request_id] = self._runtime.create_event()
            self._queue.add(request_id)
        await event.wait(None)

    def release(self, request_id: int) -> None:
        """Release the permit of `request_id`, or cancel its wait for one."""
        with self._lock:
            self._owners.discard(request_id)
            if not self._events:
                return
            self._events.pop(request_id, None)
            self._queue.discard(request_id)
            if (first_id := self._queue.get_first()) is not None and self._grant_permit(first_id):
                self._queue.discard(first_id)
                self._events.pop(first_id).set()

    def _grant_permit(self, request_id: int) -> bool:
        if len(self._owners) >= self._permit_count:
            return False
        self._owners.add(request_id)
        return True
