"""Queries several servers concurrently, so that an unreachable one adds no latency."""

import asyncio
from collections.abc import Coroutine, Iterable


async def get_first_result[T](queries: Iterable[Coroutine[object, None, T]]) -> T:
    """Run `queries`, return the first successful result, and cancel the rest.

    If all fail, raise the earliest exception.
    """
    tasks = [asyncio.create_task(query) for query in queries]
    errors = []
    try:
        for result in asyncio.as_completed(tasks):
            try:
                return await result
            except Exception as error:
                errors.append(error)
        raise errors[0]
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(discard_exception)


def discard_exception[T](task: asyncio.Task[T]) -> None:
    """Mark the exception of a finished `task` as retrieved, so that asyncio does not log it."""
    if not task.cancelled():
        task.exception()
