"""Sends the pending checks for one server in one script call."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched
from typing import cast

import hiredis
from redis.exceptions import AskError, NoScriptError, ResponseError, TryAgainError

from ratelimit_asgi.algorithms import Outcome
from ratelimit_asgi.errors import CheckExecutionError, StoreError
from ratelimit_asgi.stores.steps import Keys, Step

from .connection import PipelinedConnection, convert_error
from .protocol import ReplyCallback
from .script import Script
from .topology import SentinelService, Server

# The stub of `pack_command` accepts only a tuple of length 1.
_pack_command = cast(Callable[[tuple[str | int | bytes, ...]], bytes], hiredis.pack_command)
_ASKING = _pack_command(("ASKING",))

# A full batch is sent before the event loop's iteration ends, so that Redis executes it while
# this process prepares the next.
_MAX_BATCH_SIZE = 32
_OUTCOME_LENGTH = 6
# Errors within a script that would fail every check, and are therefore an outage.
_SERVER_ERROR = re.compile(r"OOM|READONLY|NOPERM|ACL|MISCONF|NOREPLICAS|The user executing")


class RedirectError(StoreError):
    """A cluster node did not execute a command, and sent `reply`: MOVED, ASK or TRYAGAIN."""

    def __init__(self, reply: AskError | TryAgainError) -> None:
        super().__init__(f"too many cluster redirects: {type(reply).__name__} {reply}")
        self.reply = reply


class _Batch:
    """The checks of one script call.

    The lists are parallel, so a pending check adds no object but its future for the garbage
    collector to track.
    """

    __slots__ = ("arguments", "futures", "redis_keys", "step_counts")

    def __init__(self) -> None:
        self.arguments: list[bytes] = []
        self.futures: list[asyncio.Future[list[Outcome]]] = []
        self.step_counts: list[int] = []
        self.redis_keys: list[str] = []
        """One key for each step of each check."""

    def pack(self, command: str, script: str) -> bytes:
        """Return the call in RESP: EVAL with a `script`'s source, or EVALSHA with its hash."""
        keys = self.redis_keys
        return _pack_command((command, script, len(keys), *keys, *self.arguments))

    def split_by_slot(self, get_slot: Callable[[str], int]) -> Iterable[_Batch]:
        """Return one batch for each hash slot. The keys of one check must share a slot."""
        batches: defaultdict[int, _Batch] = defaultdict(_Batch)
        start = 0
        for index, step_count in enumerate(self.step_counts):
            batch = batches[get_slot(self.redis_keys[start])]
            batch.arguments.append(self.arguments[index])
            batch.futures.append(self.futures[index])
            batch.step_counts.append(step_count)
            batch.redis_keys += self.redis_keys[start : start + step_count]
            start += step_count
        return batches.values()


class Batcher:
    """Runs one event loop's checks on `server`, with a `timeout` in seconds for each reply.

    `get_slot` maps a Redis key to its hash slot, and is `None` unless `server` is a cluster node.
    """

    def __init__(
        self,
        server: Server | SentinelService,
        script: Script,
        timeout: float,
        get_slot: Callable[[str], int] | None = None,
    ) -> None:
        self._connection = PipelinedConnection(server, timeout)
        self._script = script
        self._get_slot = get_slot
        self._loop = asyncio.get_running_loop()
        self._batch = _Batch()
        self._last_batch_size = 1

    def run(
        self, steps: tuple[Step, ...], keys: Keys, now: int | None, asking: bool = False
    ) -> asyncio.Future[list[Outcome]]:
        """Queue one check, and return a future for its outcomes. See `Store.run`.

        If `asking` is true, send the check alone, after an ASKING command.
        """
        batch, script = _Batch() if asking else self._batch, self._script
        if not batch.futures:
            script.expire_arguments()
        argument = (now is None and script.arguments.get(steps)) or script.encode(steps, now)
        future = self._loop.create_future()
        step_count = 0
        for step in steps:
            # The braces are a hash tag: a cluster keeps one client's records on one shard.
            batch.redis_keys.append(f"{step.policy.id}{{{keys[step_count]}}}")
            step_count += 1
        batch.step_counts.append(step_count)
        batch.arguments.append(argument)
        batch.futures.append(future)

        batch_size = len(batch.futures)
        if batch_size == _MAX_BATCH_SIZE:
            self._flush()
        elif batch_size == 1:
            if asking:
                self._send_with_source(batch, asking=True)
            elif self._last_batch_size == 1 and not self._connection.pending_callbacks:
                self._flush()  # Traffic is light, so waiting for more checks only adds latency.
            else:
                self._loop.call_soon(self._flush)
        return future

    def execute_command(
        self, key: str, *command: str | int, asking: bool = False
    ) -> asyncio.Future[object]:
        """Send `command`, after ASKING if `asking` is true, and return a future for its reply.

        `key` is unused. It gives this method the signature of `ClusterRouter.execute_command`.
        """
        future: asyncio.Future[object] = self._loop.create_future()

        def on_reply(reply: object) -> None:
            if isinstance(reply, Exception):
                self._fail_future(future, reply)
            elif not future.done():
                future.set_result(reply)

        self._send(_pack_command(command), on_reply, asking)
        return future

    def close(self) -> None:
        """Close the connection, and fail the commands that await a reply."""
        self._connection.abort(StoreError("the store is closed"))

    def _flush(self) -> None:
        batch, sha = self._batch, self._script.sha
        if not batch.futures:
            return
        self._batch, self._last_batch_size = _Batch(), len(batch.futures)
        if self._get_slot is None:
            self._connection.send(batch.pack("EVALSHA", sha), partial(self._resolve_batch, batch))
            return
        # A cluster accepts one slot per call, but the calls still share a round trip.
        batches = batch.split_by_slot(self._get_slot)
        self._connection.send(
            b"".join([batch.pack("EVALSHA", sha) for batch in batches]),
            *[partial(self._resolve_batch, batch) for batch in batches],
        )

    def _send_with_source(self, batch: _Batch, asking: bool = False) -> None:
        command = batch.pack("EVAL", self._script.source)
        self._send(command, partial(self._resolve_batch, batch), asking)

    def _send(self, command: bytes, on_reply: ReplyCallback, asking: bool) -> None:
        if asking:
            self._connection.send(_ASKING + command, lambda reply: None, on_reply)
        else:
            self._connection.send(command, on_reply)

    def _resolve_batch(self, batch: _Batch, reply: object) -> None:
        """Complete the futures of `batch` from `reply`, whose layout check.lua documents."""
        if not isinstance(reply, list):
            self._handle_error_reply(batch, reply)
            return
        while isinstance(reply[-1], bytes):
            message, check_index = reply.pop().decode(errors="replace"), reply.pop()
            error_type = ResponseError if _SERVER_ERROR.search(message) else CheckExecutionError
            self._fail_future(batch.futures[check_index], error_type(message))
        outcomes = cast("list[Outcome]", [*batched(reply, _OUTCOME_LENGTH, strict=True)])
        end = 0
        for index, future in enumerate(batch.futures):
            start, end = end, end + batch.step_counts[index]
            if not future.done():
                future.set_result(outcomes[start:end])

    def _handle_error_reply(self, batch: _Batch, reply: object) -> None:
        if isinstance(reply, NoScriptError):
            self._send_with_source(batch)
            return
        error = reply if isinstance(reply, Exception) else StoreError(f"invalid reply {reply!r}")
        for future in batch.futures:
            self._fail_future(future, error)

    def _fail_future[T](self, future: asyncio.Future[T], cause: Exception) -> None:
        if isinstance(cause, AskError | TryAgainError) and self._get_slot is not None:
            error: StoreError = RedirectError(cause)
        elif isinstance(cause, AskError):
            error = StoreError("this Redis is part of a cluster; use a redis+cluster:// URL")
        else:
            error = convert_error(cause)
            if isinstance(cause, ResponseError):
                # After a failover, a new connection to this address may reach a writable server.
                self._connection.abort(error)
        if not future.done():
            future.set_exception(error)
