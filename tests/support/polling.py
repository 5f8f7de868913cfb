"""Poll a condition, for the events that a manual clock cannot control."""

import asyncio
import time
from inspect import isawaitable


def wait_until(condition, timeout=30):
    """Return the first truthy result of `condition()`. Fail after `timeout` seconds."""
    start_time = time.monotonic()
    while not (result := condition()):
        time.sleep(_get_poll_interval(start_time, timeout))
    return result


async def wait_until_async(condition, timeout=30):
    """Like `wait_until`, without blocking the event loop. `condition` may be async."""
    start_time = time.monotonic()
    while True:
        result = condition()
        if isawaitable(result):
            result = await result
        if result:
            return result
        await asyncio.sleep(_get_poll_interval(start_time, timeout))


def _get_poll_interval(start_time, timeout):
    """Return an interval that grows from 2 ms to 20 ms. Fail if `timeout` has elapsed."""
    elapsed = time.monotonic() - start_time
    assert elapsed < timeout, f"condition is still false after {timeout} s"
    return min(max(elapsed / 20, 0.002), 0.02)
