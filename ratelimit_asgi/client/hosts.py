"""Each host's request queue, and a bounded registry of hosts."""

import threading
from time import monotonic

from ratelimit_asgi._support.wait_queue import WaitQueue
from ratelimit_asgi.client.capacity_tracker import Attempt
from ratelimit_asgi.client.headers import MAX_DELAY, Capacity
from ratelimit_asgi.client.rate_estimator import RateEstimator
from ratelimit_asgi.client.runtime import Event, Runtime

MAX_IDLE_HOST_COUNT = 1024
_KEEP_ALIVE_TIMEOUT = 5  # seconds after which httpx closes an idle connection


class Host:
    """Dispatches one host's requests in order of request ID, as its `RateEstimator` allows.

    A retry keeps its ID, so newer requests cannot starve it. Only the head of the queue waits
    with a timeout; the others wait until they become the head. It is thread-safe.
    """

    def __init__(self, name: str, max_wait: float, runtime: Runtime) -> None:
        self.name = name
        self.reference_count = 0
        self.last_used_at = 0.0
        self.is_cold = True  # whether the next request must open a connection first
        self.last_retry_after: str | None = None  # the latest refusal's header, for logging
        self._runtime = runtime
        self._lock = threading.Lock()
        self._estimator = RateEstimator(max_wait)
        self._queue = WaitQueue[int]()
        self._events: dict[int, Event] = {}

    @property
    def blocked_seconds(self) -> float:
        """The remainder of a delay that the server requested. It is negative after the delay."""
        return self._estimator.blocked_until - monotonic()

    def enqueue(self, request_id: int) -> None:
        """Add a request to the queue. Call `dequeue` afterwards."""
        with self._lock:
            self._queue.add(request_id, ticket=request_id)

    def dequeue(self, request_id: int) -> None:
        """Remove a request from the queue, and wake the head."""
        with self._lock:
            self._queue.discard(request_id)
            self._events.pop(request_id, None)
            self._wake_head()

    async def wait_until_ready(self, request_id: int) -> None:
        """Return when `request_id` is the head of the queue and the estimated delay is 0."""
        while True:
            with self._lock:
                timeout = None
                if self._queue.get_first() == request_id:
                    timeout = min(self._estimator.get_delay(monotonic()), MAX_DELAY)
                    if not timeout:
                        return
                event = self._events[request_id] = self._runtime.create_event()
            await event.wait(timeout)

    def try_start_attempt(self, request_id: int) -> Attempt | None:
        """Start an attempt, or return `None` if a delay applies or an older request is queued."""
        with self._lock:
            now = monotonic()
            first_id = self._queue.get_first()
            if (first_id is not None and first_id < request_id) or self._estimator.get_delay(now):
                return None
            return self._estimator.start_attempt(now)

    def record_admission(self, attempt: Attempt, capacity: Capacity | None) -> None:
        """Finish an `attempt` whose response was not a refusal."""
        with self._lock:
            self._estimator.record_admission(attempt, monotonic(), capacity)
            self._wake_head()

    def record_refusal(self, attempt: Attempt, pause: float, capacity: Capacity | None) -> None:
        """Finish a refused `attempt`, and block all requests for `pause` seconds."""
        with self._lock:
            self._estimator.record_refusal(attempt, monotonic(), pause, capacity)
            self._wake_head()

    def record_failure(self, attempt: Attempt) -> None:
        """Finish an `attempt` that failed or was cancelled."""
        with self._lock:
            self._estimator.record_failure(attempt)
            self._wake_head()

    def _wake_head(self) -> None:
        if self._events and (first_id := self._queue.get_first()) in self._events:
            self._events.pop(first_id).set()


class HostRegistry:
    """The hosts in use, and up to `MAX_IDLE_HOST_COUNT` idle ones. It is thread-safe."""

    def __init__(self, max_wait: float, runtime: Runtime) -> None:
        self._max_wait = max_wait
        self._runtime = runtime
        self._lock = threading.Lock()
        self._hosts: dict[str, Host] = {}
        self._active_count = 0

    def acquire(self, name: str) -> Host:
        """Return the host called `name`, which cannot be evicted until `release`."""
        with self._lock:
            if (host := self._hosts.get(name)) is None:
                host = self._hosts[name] = Host(name, self._max_wait, self._runtime)
            if not host.reference_count:
                self._active_count += 1
                host.is_cold |= monotonic() - host.last_used_at > _KEEP_ALIVE_TIMEOUT
            host.reference_count += 1
            return host

    def release(self, host: Host) -> None:
        """Drop one reference to `host`, and evict idle hosts if there are too many."""
        with self._lock:
            host.reference_count -= 1
            host.last_used_at = monotonic()
            self._active_count -= not host.reference_count
            if len(self._hosts) - self._active_count > MAX_IDLE_HOST_COUNT:
                self._evict_idle_hosts()

    def _evict_idle_hosts(self) -> None:
        """Evict half of the idle hosts: least recently used first, and blocked ones last."""
        idle_hosts = [host for host in self._hosts.values() if not host.reference_count]
        idle_hosts.sort(key=lambda host: (host.blocked_seconds > 0, host.last_used_at))
        for host in idle_hosts[: len(idle_hosts) // 2]:
            del self._hosts[host.name]
