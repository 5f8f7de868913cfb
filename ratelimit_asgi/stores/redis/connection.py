"""One pipelined connection with a reply timeout. It never retries a command."""

import asyncio
import re
from collections import deque
from contextlib import suppress
from contextvars import Context
from functools import partial

from redis import AuthenticationError, RedisError, ResponseError
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoPermissionError

from ratelimit_asgi.errors import StoreAccessError, StoreError
from ratelimit_asgi.stores.deadline import CONNECT_ITERATIONS, READ_ITERATIONS, Deadline

from .protocol import ClientProtocol, ReplyCallback, SocketProtocol, create_protocol
from .topology import SentinelService, Server

_MIN_CONNECT_SECONDS = 2
_SENTINEL_POLL_SECONDS = 1.5
# Within a script, an ACL denial is a generic error, whose text depends on the server's version.
_SCRIPT_ACL_ERROR = re.compile(r"NOPERM|ACL failure|The user executing")


def convert_error(error: Exception) -> StoreError:
    """Return `error` as a `StoreError`, or as a `StoreAccessError` if retrying cannot help."""
    if isinstance(error, StoreError):
        return error
    if isinstance(error, AuthenticationError):
        return StoreAccessError(f"wrong or missing password, or user name: {error}")
    if isinstance(error, NoPermissionError) or _SCRIPT_ACL_ERROR.search(str(error)):
        return StoreAccessError(f"the ACL user lacks a permission: {error}")
    return StoreError(f"{type(error).__name__}: {error}")


class PipelinedConnection:
    """Connects to `server` on demand, and passes each reply to its command's callback.

    If no reply arrives for `timeout` seconds, every pending callback receives a `StoreError`.
    """

    def __init__(self, server: Server | SentinelService, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._protocol: SocketProtocol | ClientProtocol | None = None
        self._unsent_commands: list[bytes] = []
        self.pending_callbacks: deque[ReplyCallback] = deque()
        """The callbacks of the commands that have no reply yet, oldest first."""
        self._used_since_poll = False
        self._deadline = Deadline(timeout, self._handle_timeout)

    def send(self, commands: bytes, *callbacks: ReplyCallback) -> None:
        """Send RESP-encoded `commands` as soon as there is a connection. Each needs a callback."""
        if self._protocol is not None:
            self._protocol.write(commands)
        else:
            self._unsent_commands.append(commands)
            if self._task is None:
                # The connection outlives this request, so it must not keep its context alive.
                self._task = self._loop.create_task(self._run_connection(), context=Context())
        if not self.pending_callbacks:
            self._deadline.restart(READ_ITERATIONS if self._protocol else CONNECT_ITERATIONS)
        self.pending_callbacks.extend(callbacks)

    def abort(self, error: StoreError) -> None:
        """Disconnect, and fail every pending command with `error`. The next `send` reconnects."""
        if self._task is not None:
            self._task.cancel()
        self._task = self._protocol = None
        self._fail_pending(error)

    def _fail_pending(self, error: StoreError) -> None:
        callbacks = self.pending_callbacks
        self.pending_callbacks, self._unsent_commands = deque(), []
        for callback in callbacks:
            callback(error)

    def _dispatch_reply(self, task: asyncio.Task[None] | None, reply: object) -> None:
        if task is not self._task:
            return  # The reply is from an aborted connection.
        if isinstance(reply, Exception) and not isinstance(reply, ResponseError):
            self.abort(convert_error(reply))
            return
        self._used_since_poll = True
        self.pending_callbacks.popleft()(reply)
        if self.pending_callbacks:
            self._deadline.restart(READ_ITERATIONS)

    async def _run_connection(self) -> None:
        """Connect, then read replies. Reading while idle detects a closed connection early."""
        task, connection, sentinel_poller = self._task, None, None
        close_reason = StoreError("the event loop is closing")
        try:
            server, connection = await self._connect()
            protocol = create_protocol(connection, partial(self._dispatch_reply, task))
            self._protocol = protocol
            if isinstance(self._server, SentinelService):
                sentinel_poller = asyncio.create_task(self._abort_on_failover(server))
            if self._unsent_commands:
                protocol.write(b"".join(self._unsent_commands))
                self._unsent_commands = []
            await protocol.read_replies()
        except Exception as error:
            # Any exception must reach the pending callbacks, or their callers would hang.
            close_reason = convert_error(error)
        finally:
            if self._task is task:
                self._task = None
                self.abort(close_reason)
            if sentinel_poller is not None:
                sentinel_poller.cancel()
            if connection is not None:
                await connection.disconnect(nowait=True)

    async def _connect(self) -> tuple[Server, AbstractConnection]:
        while True:
            try:
                async with asyncio.timeout(max(_MIN_CONNECT_SECONDS, 4 * self._timeout)):
                    server = await self._server.find_primary()
                    connection = server.create_connection()
                    await connection.connect()  # type: ignore[no-untyped-call]
                    return server, connection
            except TimeoutError:
                # Pending commands are governed by `_deadline`, which excludes event loop stalls.
                if not self.pending_callbacks:
                    raise

    async def _abort_on_failover(self, connected_server: Server) -> None:
        """Poll the Sentinels, and disconnect once `connected_server` is not the primary.

        After a planned failover the old primary accepts writes for 10 seconds, then loses them.
        """
        primary = connected_server
        while primary == connected_server:
            await asyncio.sleep(_SENTINEL_POLL_SECONDS)
            if self._used_since_poll:
                self._used_since_poll = False
                with suppress(RedisError, TimeoutError):
                    async with asyncio.timeout(_MIN_CONNECT_SECONDS):
                        primary = await self._server.find_primary()
        while self.pending_callbacks:
            await asyncio.sleep(0.001)
        self.abort(StoreError("the primary has changed"))

    def _handle_timeout(self) -> None:
        if not self.pending_callbacks:
            return
        error = StoreError(f"no reply within {self._timeout} s")
        if self._protocol is None:
            self._fail_pending(error)  # The connection attempt continues, for later commands.
        else:
            self.abort(error)
