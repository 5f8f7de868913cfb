"""A timeout that distinguishes an unresponsive store from a blocked event loop."""

import asyncio
from collections.abc import Callable
from contextvars import Context

READ_ITERATIONS = 3
"""The event loop iterations needed to read a reply that has arrived."""
CONNECT_ITERATIONS = 40
"""The event loop iterations needed to connect, and then read a reply."""

_TICKS_PER_TIMEOUT = 8


class Deadline:
    """Calls `on_expiry` `timeout` seconds after `restart`, excluding event loop stalls."""

    def __init__(self, timeout: float, on_expiry: Callable[[], object]) -> None:
        self._timeout = timeout
        self._on_expiry = on_expiry
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._seconds_left = timeout
        self._iterations_left = 0
        self._last_tick_time = 0.0

    def restart(self, grace_iterations: int) -> None:
        """Restart the timeout. After it, the loop has `grace_iterations` more to read a reply."""
        self._seconds_left = self._timeout
        self._iterations_left = grace_iterations
        self._last_tick_time = self._loop.time()
        if self._timer is None:
            self._handle_tick()

    def cancel(self) -> None:
        """Stop the timeout without calling `on_expiry`."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _handle_tick(self) -> None:
        now, interval = self._loop.time(), self._timeout / _TICKS_PER_TIMEOUT
        # A very late tick means that this process was blocked, which is not the store's latency.
        self._seconds_left -= min(now - self._last_tick_time, 2 * interval)
        self._last_tick_time = now
        if self._seconds_left > 0:
            delay = min(interval, self._seconds_left)
            self._timer = self._loop.call_later(delay, self._handle_tick, context=Context())
        elif self._iterations_left:
            self._iterations_left -= 1
            self._timer = self._loop.call_soon(self._handle_tick)
        else:
            self._timer = None
            self._on_expiry()
