"""A clock that jumps to the next timer, so that tests assert exact delays without sleeping."""

import asyncio
import selectors


class VirtualClock:
    """`now` is the virtual time in seconds, starting at 0."""

    def __init__(self):
        self.now = 0.0

    def get_unix_time(self):
        """Return the time for a limiter's `clock=`. It starts at a UTC midnight in the past."""
        return 1_700_006_400 + self.now

    def run_coroutine(self, coroutine):
        """Return the result of `coroutine`, run in a new event loop that uses this clock."""
        return asyncio.run(coroutine, loop_factory=lambda: _VirtualEventLoop(self))


class _VirtualSelector(selectors.DefaultSelector):
    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task waits without a timeout"
        self.clock.now += timeout
        return super().select(0)


class _VirtualEventLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        super().__init__(_VirtualSelector(clock))
        self.clock = clock
        self._clock_resolution = 1e-12

    def time(self):
        return self.clock.now
