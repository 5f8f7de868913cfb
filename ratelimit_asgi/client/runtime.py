"""The operations that differ between blocking and async use.

The retry logic is written once, as coroutines over a `Runtime`. The coroutines of
`BlockingRuntime` never suspend, so `run_without_loop` can complete them with no event loop.
"""

import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Protocol

import anyio

from ratelimit_asgi._support.background import run_blocking
from ratelimit_asgi.client.protocols import Request, Response, Transport


class Event(Protocol):
    """A one-shot signal to a waiting thread or task."""

    def set(self) -> None:
        """Wake the waiter."""

    async def wait(self, timeout: float | None) -> None:
        """Return when the event is set or after `timeout` seconds. `None` means no timeout."""


class ChunkIterator(Iterator[bytes], AsyncIterator[bytes], Protocol):
    """A response body that either runtime can read one chunk at a time."""


class Runtime(Protocol):
    """Waits and I/O, for either threads or tasks."""

    def create_event(self) -> Event:
        """Return an unset event."""

    async def run_coroutine[T](self, coroutine: Coroutine[object, None, T]) -> T:
        """Return the result of `coroutine`, which may need an event loop."""

    async def send_request(self, transport: Transport, request: Request) -> Response:
        """Send `request` through `transport`, and return the response."""

    async def read_chunk(self, chunks: ChunkIterator) -> bytes | None:
        """Return the next of `chunks`, or `None` at the end of the body."""

    async def close_response(self, response: Response) -> None:
        """Close `response`, which releases its connection."""


class BlockingEvent(Event):
    """An event that blocks the waiting thread."""

    def __init__(self) -> None:
        self._event = threading.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, timeout: float | None) -> None:
        self._event.wait(timeout)


class AsyncEvent(Event):
    """An event that suspends the waiting task."""

    def __init__(self) -> None:
        self._event = anyio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, timeout: float | None) -> None:
        with anyio.move_on_after(timeout):
            await self._event.wait()


class BlockingRuntime(Runtime):
    """Blocks the calling thread, and never suspends."""

    def create_event(self) -> Event:
        return BlockingEvent()

    async def run_coroutine[T](self, coroutine: Coroutine[object, None, T]) -> T:
        return run_blocking(coroutine)

    async def send_request(self, transport: Transport, request: Request) -> Response:
        return transport.handle_request(request)

    async def read_chunk(self, chunks: ChunkIterator) -> bytes | None:
        return next(chunks, None)

    async def close_response(self, response: Response) -> None:
        response.close()


class AsyncRuntime(Runtime):
    """Runs on the caller's event loop."""

    def create_event(self) -> Event:
        return AsyncEvent()

    async def run_coroutine[T](self, coroutine: Coroutine[object, None, T]) -> T:
        return await coroutine

    async def send_request(self, transport: Transport, request: Request) -> Response:
        return await transport.handle_async_request(request)

    async def read_chunk(self, chunks: ChunkIterator) -> bytes | None:
        return await anext(chunks, None)

    async def close_response(self, response: Response) -> None:
        await response.aclose()


def run_without_loop[T](coroutine: Coroutine[object, None, T]) -> T:
    """Return the result of `coroutine`, which must complete without suspending."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a coroutine suspended on the blocking runtime")
