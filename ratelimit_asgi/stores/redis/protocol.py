"""Writes commands and reads replies on a connection that redis-py has opened and authenticated."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import hiredis
from redis import ConnectionError, RedisError, ResponseError
from redis.asyncio.connection import AbstractConnection, DefaultParser

from ratelimit_asgi._support.introspection import get_redis_transport

type ReplyCallback = Callable[[object], None]
"""Receives a command's parsed reply or, if the command failed, an exception."""

_INCOMPLETE = sentinel("_INCOMPLETE")


def create_protocol(
    connection: AbstractConnection, on_reply: ReplyCallback
) -> SocketProtocol | ClientProtocol:
    """Return the fastest protocol that `connection` supports. `on_reply` receives every reply."""
    if transport := get_redis_transport(connection):
        return SocketProtocol(transport, on_reply)
    return ClientProtocol(connection, on_reply)


class SocketProtocol(asyncio.Protocol):
    """Replaces redis-py's streams on `transport`, as they cost an event loop iteration per read."""

    def __init__(self, transport: asyncio.Transport, on_reply: ReplyCallback) -> None:
        self._transport, self._on_reply = transport, on_reply
        self._reader = hiredis.Reader(
            replyError=DefaultParser.parse_error, notEnoughData=_INCOMPLETE
        )
        self._disconnected = asyncio.Event()
        self._disconnect_error: Exception | None = None
        transport.set_protocol(self)

    def write(self, commands: bytes) -> None:
        """Send RESP-encoded `commands`, unless the connection is closing."""
        if not self._transport.is_closing():
            self._transport.write(commands)

    async def read_replies(self) -> None:
        """Wait while `data_received` dispatches replies. Raise when the connection is lost."""
        try:
            if not self._transport.is_closing():
                await self._disconnected.wait()
            raise ConnectionError(str(self._disconnect_error or "Connection closed by server."))
        finally:
            # `close` would wait for a TLS peer, and for unsent data.
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not _INCOMPLETE:
            if type(reply) is not hiredis.PushNotification:
                self._on_reply(reply)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnect_error = exc
        self._disconnected.set()


class ClientProtocol:
    """Uses redis-py's own methods, for a `connection` with no socket, such as fakeredis's."""

    def __init__(self, connection: AbstractConnection, on_reply: ReplyCallback) -> None:
        self._connection, self._on_reply = connection, on_reply

    def write(self, commands: bytes) -> None:
        """Send RESP-encoded `commands`, unless the connection is closed."""
        asyncio.create_task(self._send_commands(commands), eager_start=True)  # noqa: RUF006

    async def read_replies(self) -> None:
        """Dispatch replies. Raise when the connection is lost."""
        while True:
            try:
                reply = await self._connection.read_response(disconnect_on_error=False)
            except ResponseError as error:
                reply = error
            self._on_reply(reply)

    async def _send_commands(self, commands: bytes) -> None:
        # A failed write closes the connection, which `read_replies` reports.
        if self._connection.is_connected:
            with suppress(RedisError):
                await self._connection.send_packed_command(commands, check_health=False)
