"""Reads a request's messages before the app does, and replays them to it."""

import asyncio
from collections import deque

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

MAX_FUNCTION_READ_BYTES = 16 * 2**20
MAX_QUEUED_READ_BYTES = 2**20
_MESSAGE_OVERHEAD_BYTES = 256


class ReceiveBuffer:
    """Keeps each message that is read from `receive`, until `replay` returns it."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: deque[Message] = deque()
        self._byte_count = 0

    @property
    def has_read(self) -> bool:
        """Whether any message has been read."""
        return self._byte_count > 0

    async def replay(self) -> Message:
        """Return the next message for the app. This is the app's `receive`."""
        return self._messages.popleft() if self._messages else await self._receive()

    async def read(self) -> Message:
        """Return the next message for a rule's function, or raise a 413 past the size bound."""
        message = await self._buffer_next_message()
        if self._byte_count > MAX_FUNCTION_READ_BYTES:
            raise HTTPException(413, f"The body exceeds {MAX_FUNCTION_READ_BYTES >> 20} MiB.")
        return message

    async def wait_for_disconnect(self) -> None:
        """Return when the client disconnects, which ASGI reports only after the entire body."""
        while self._byte_count < MAX_QUEUED_READ_BYTES:
            if (await self._buffer_next_message())["type"].endswith(".disconnect"):
                return
        await asyncio.Future()

    async def _buffer_next_message(self) -> Message:
        message = await self._receive()
        self._messages.append(message)
        self._byte_count += len(message.get("body", b"")) + _MESSAGE_OVERHEAD_BYTES
        return message
