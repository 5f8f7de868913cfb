"""Generate steady in-process traffic during a store outage, and record the results."""

import asyncio
import time
from collections import Counter
from itertools import count

from tests.support.asgi import PEER, send_request
from tests.support.polling import wait_until_async

_INTERVAL = 0.005


class LoadGenerator:
    """Sends `instance.app` two requests every 5 ms: from a repeat client and from a new one.

    As an async context manager, it runs from 0.3 s before the block until 0.3 s after it.
    """

    def __init__(self, instance):
        self.instance = instance
        self.repeat_client_statuses = Counter()
        self.new_client_statuses = Counter()
        self.max_latency = 0
        """In seconds, excluding the time in which the whole event loop was stalled."""
        self.recovery_time = None
        """The duration of `wait_for_recovery`, in seconds."""
        self._stall_time = 0
        self._is_stopping = False

    async def __aenter__(self):
        self._task = asyncio.create_task(self._generate_requests())
        await asyncio.sleep(0.3)
        return self

    async def __aexit__(self, *exc_info):
        await asyncio.sleep(0.3)
        self._is_stopping = True
        await self._task

    async def wait_for_recovery(self):
        """Wait for the limiter to recover. Call this as soon as Redis is available again."""
        start_time = time.monotonic()
        await wait_until_async(lambda: self.instance.has_recovered)
        self.recovery_time = time.monotonic() - start_time

    def assert_single_outage(self, max_admitted):
        """Assert one outage, with low latency, fast recovery and no new client refused.

        At most `max_admitted` of the repeat client's requests may have been admitted.
        """
        print(f"max latency {self.max_latency:.3f} s, recovery time {self.recovery_time:.2f} s")
        assert self.max_latency < 0.3
        assert self.recovery_time < 3
        assert self.new_client_statuses.keys() == {200}
        assert self.repeat_client_statuses.keys() == {200, 429}
        assert self.repeat_client_statuses[200] <= max_admitted
        assert self.instance.event_names == ["Outage", "Recovery"]

    async def _generate_requests(self):
        async with asyncio.TaskGroup() as tasks:
            for index in count():
                if self._is_stopping:
                    return
                new_peer = f"2001:db8:{index:x}::1"
                tasks.create_task(self._measure_request(PEER, self.repeat_client_statuses))
                tasks.create_task(self._measure_request(new_peer, self.new_client_statuses))
                start_time = time.monotonic()
                await asyncio.sleep(_INTERVAL)
                lag = time.monotonic() - start_time - _INTERVAL
                # The cap keeps a limiter that blocks the loop visible in `max_latency`.
                self._stall_time += min(lag, 0.2) if lag > _INTERVAL else 0

    async def _measure_request(self, peer, statuses):
        start_time = time.monotonic() - self._stall_time
        status = (await send_request(self.instance.app, peer=peer)).status
        statuses[status] += 1
        await asyncio.sleep(0)
        self.max_latency = max(self.max_latency, time.monotonic() - self._stall_time - start_time)
