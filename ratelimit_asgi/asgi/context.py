"""One request's results, and the reservations to finish when its response ends."""

from collections import Counter
from collections.abc import Awaitable
from inspect import isawaitable, markcoroutinefunction
from typing import override

from starlette.responses import Response
from starlette.types import Message, Receive, Send

from ratelimit_asgi._support.background import run_from_any_thread, run_shielded
from ratelimit_asgi.core.decision import Decision, build_decision
from ratelimit_asgi.core.engine import Engine
from ratelimit_asgi.core.reservation import Reservation
from ratelimit_asgi.core.result import CheckResult

from .charge import Charge
from .headers import RAW_HEADER_NAMES, get_limit_headers

_START_TYPES = frozenset(
    {"http.response.start", "websocket.http.response.start", "websocket.accept"}
)
_END_TYPES = frozenset(
    {"http.response.body", "http.response.pathsend", "http.response.zerocopysend"}
    | {"websocket.http.response.body", "websocket.close"}
)
# A server accepts a body of this size without waiting for the client to read it.
_MAX_UNBLOCKED_BODY_BYTES = 2**16


class RequestContext(Charge):
    """The state of one request. The outermost integration creates it, and must finish it."""

    __slots__ = ("engine", "is_finished", "reservations", "results")

    is_finished: bool
    results: tuple[CheckResult, ...]
    reservations: tuple[Reservation, ...]
    engine: Engine
    """The engine of the latest check. It is unset before the first."""
    send: Send
    """The server's `send`. It is set while `forward_message` is in use."""
    receive: Receive | None = None
    """The app's `receive`, if a middleware has buffered messages for it."""
    status = 0
    """The response's status, or 0 until it is known."""
    _pending_resets: tuple[tuple[Reservation, list[int]], ...] = ()

    @property
    @override
    def decision(self) -> Decision:
        return build_decision(self.results)

    @markcoroutinefunction
    def forward_message(self, message: Message) -> Awaitable[None]:
        """Act as the app's `send`, and add the limit headers to the start of the response."""
        if message["type"] in _START_TYPES:
            self.status = message.get("status", 101)
            if limit_headers := get_limit_headers(self.results):
                headers = message.get("headers") or ()
                headers = [header for header in headers if header[0] not in RAW_HEADER_NAMES]
                headers += limit_headers
                message = {**message, "headers": headers}
        elif self.reservations and message["type"] in _END_TYPES and not message.get("more_body"):
            return self._send_last_message(message)
        return self.send(message)

    def is_active(self, response: Response) -> bool:
        """Return whether this is the context of the request that got `response` from FastAPI."""
        return not self.is_finished

    def watch_exit(self) -> None:
        """Ensure that the end of the request is noticed. Only a `RouteContext` has to act."""

    def handle_result(self, result: object) -> object:
        """Return what FastAPI should send for an endpoint's `result`: by default, the same."""
        return result

    async def finish(self) -> None:
        """Apply the resets, refunds and settlement, and release the slots. Only one call acts."""
        if not self.is_finished:
            self.is_finished = True
            if self.reservations:
                await run_shielded(self._finish_reservations())

    @override
    def settle(self, actual_cost: int) -> None:
        super().settle(actual_cost)
        if self.is_finished and self.reservations:
            run_from_any_thread(self._apply_settlement())

    @override
    def reset(self) -> None:
        self._pending_resets = tuple(
            (reservation, indexes)
            for reservation in self.reservations
            if (indexes := _list_conditional_indexes(reservation))
        )
        if self.results and not self._pending_resets:
            result = self.results[-1]
            if not self.reservations or self.reservations[-1].result is not result:
                self.reservations += (self.engine.create_reservation(result),)
            self._pending_resets = ((self.reservations[-1], [*range(len(result.outcomes))]),)
        if not self._will_finish():
            run_from_any_thread(self._apply_resets())

    def _will_finish(self) -> bool:
        return not self.is_finished

    async def _send_last_message(self, message: Message) -> None:
        self.status = self.status or 403  # A WebSocket that is closed before it is accepted.
        # A client that has the entire response may retry at once, and must find its slot free.
        if "path" not in message and len(message.get("body", b"")) <= _MAX_UNBLOCKED_BODY_BYTES:
            await self.finish()
        await self.send(message)
        await self.finish()

    async def _finish_reservations(self) -> None:
        try:
            await self._apply_resets()
            for reservation in self.reservations:
                await self._refund_uncounted(reservation)
            await self._apply_settlement()
        finally:
            for reservation in self.reservations:
                await reservation.release()

    async def _refund_uncounted(self, reservation: Reservation) -> None:
        """Refund each rule whose `count_if` is false for the response's status."""
        check = reservation.result.check
        is_counted: dict[int, object] = {}
        uncounted_indexes = []
        for index, rule in enumerate(check.rules):
            if rule.count_if is not None:
                rule_index = check.rule_indexes[index]
                if rule_index not in is_counted:
                    value = rule.count_if(self.status or 500)
                    is_counted[rule_index] = await value if isawaitable(value) else value
                if not is_counted[rule_index]:
                    uncounted_indexes.append(index)
        if uncounted_indexes:
            await reservation.refund(uncounted_indexes)

    async def _apply_resets(self) -> None:
        for reservation, indexes in self._pending_resets:
            await reservation.reset(indexes)

    async def _apply_settlement(self) -> None:
        if self._actual_cost is not None:
            for reservation in self.reservations:
                await reservation.settle(self._actual_cost)


class MiddlewareContext(RequestContext):
    """The context of a request whose response a middleware sends through `send`.

    `used_names` has the default rule names of the middlewares that the request has entered.
    """

    __slots__ = ("receive", "send", "status", "used_names")

    def __init__(self, send: Send, used_names: Counter[str]) -> None:
        self.is_finished, self.results, self.reservations = False, (), ()
        self.send, self.receive, self.status = send, None, 0
        self.used_names = used_names


def _list_conditional_indexes(reservation: Reservation) -> list[int]:
    return [index for index, rule in enumerate(reservation.result.check.rules) if rule.count_if]
