"""Runs coroutines that must finish when their caller is cancelled, blocked or has no event loop."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextvars import Context
from functools import cache

from .fork import call_after_fork

type Work[T] = Coroutine[object, None, T]

# An event loop holds only weak references to its tasks.
_running_tasks: set[asyncio.Task[object]] = set()


def start_task[T](work: Work[T]) -> asyncio.Task[T]:
    """Start `work` eagerly on the running event loop, and keep it referenced until it ends."""
    task = asyncio.Task(work, loop=asyncio.get_running_loop(), eager_start=True)
    if not task.done():
        _running_tasks.add(task)
        task.add_done_callback(_running_tasks.discard)
    return task


def run_shielded[T](work: Work[T]) -> asyncio.Future[T]:
    """Start `work`, and return a future whose cancellation does not cancel it."""
    return asyncio.shield(start_task(work))


def run_in_background[T](work: Work[T]) -> Future[T]:
    """Run `work` on the background event loop, whose thread starts at first use."""
    return Context().run(asyncio.run_coroutine_threadsafe, work, _get_background_loop())


def run_blocking[T](work: Work[T]) -> T:
    """Run `work` on the background event loop, and block until it returns."""
    future = run_in_background(work)
    try:
        return future.result()
    finally:
        future.cancel()  # After KeyboardInterrupt, `work` must not continue and acquire a slot.


def run_from_any_thread(work: Work[object]) -> None:
    """Start `work` on this thread's event loop or, if there is none, run it to completion."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        run_blocking(work)
    else:
        start_task(work)


@cache
def _get_background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ratelimit-asgi", daemon=True).start()
    return loop


call_after_fork(_get_background_loop.cache_clear)
