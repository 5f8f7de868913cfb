"""The response to a refused request, which is the same from every integration."""

import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from inspect import isawaitable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketState

from ratelimit_asgi._support.introspection import set_default_exception_handler
from ratelimit_asgi.algorithms import NEVER, SECOND, WAIT, Algorithm
from ratelimit_asgi.core.check import Check
from ratelimit_asgi.core.decision import Decision, build_decision
from ratelimit_asgi.core.result import CheckResult, Source
from ratelimit_asgi.errors import ConfigError

from .charge import CONTEXT_KEY
from .cors import EXPOSED_HEADERS
from .headers import Header, get_limit_headers

# The first argument is an `HTTPConnection`, but a function may declare a `Request`.
type RefusalHandler = Callable[[Any, Decision], object]

_CLOSE_CODE_TRY_AGAIN_LATER = 1013
_MAX_CLOSE_REASON_LENGTH = 123
_CONSTANT_HEADERS = (
    (b"cache-control", b"no-store"),
    (b"access-control-expose-headers", EXPOSED_HEADERS.encode()),
)
_UNAVAILABLE = Source.UNAVAILABLE


@dataclass(frozen=True, slots=True)
class RefusalResponder:
    """Builds and sends refusals. `Limiter` describes the options; `jitter` is in seconds."""

    on_refusal: RefusalHandler | None
    documentation: str | None
    jitter: float

    def build_response(self, results: Sequence[CheckResult]) -> tuple[list[Header], bytes]:
        """Return the headers and body for a request whose last result is a refusal."""
        refusal = results[-1]
        index = refusal.get_limiting_index()
        wait, retry_after = refusal.outcomes[index][WAIT], None
        if wait != NEVER:
            jitter = random.uniform(0, self.jitter) if self.jitter else 0
            retry_after = math.ceil(wait / SECOND + jitter)
        headers, body = _build_cacheable_parts(
            refusal.check, index, refusal.get_refusal_type(index), retry_after, self.documentation
        )
        return [*headers, *get_limit_headers(results)], body

    async def send_refusal(
        self,
        results: Sequence[CheckResult],
        scope: Scope,
        receive: Receive,
        send: Send,
        connection: HTTPConnection | None = None,
    ) -> None:
        """Send the refusal for `results`. `on_refusal` gets `connection`, or else a new one."""
        headers, body = self.build_response(results)
        if scope["type"] == "http":
            start_type, body_type = "http.response.start", "http.response.body"
        elif "websocket.http.response" in (scope.get("extensions") or ()):
            start_type, body_type = "websocket.http.response.start", "websocket.http.response.body"
        else:
            await send({"type": "websocket.close", "code": _CLOSE_CODE_TRY_AGAIN_LATER})
            return
        if self.on_refusal is not None:
            if connection is None:
                connection = (Request if scope["type"] == "http" else WebSocket)(
                    scope, receive, send
                )
            response = self.on_refusal(connection, build_decision(results))
            if isawaitable(response):
                response = await response
            if callable(response):
                await response(scope, receive, partial(_send_with_headers, send, headers))
                return
            if response is not None:
                raise ConfigError(
                    f"on_refusal returned a {type(response).__name__}; return a Response, or "
                    "None for the default response"
                )
        await send({"type": start_type, "status": _get_status(results[-1]), "headers": headers})
        await send({"type": body_type, "body": body})


async def _send_with_headers(send: Send, defaults: list[Header], message: Message) -> None:
    """Send a `message` of the user's response, with those of `defaults` that it does not set."""
    if message["type"].endswith(".response.start"):
        headers = list(message.get("headers", ()))
        excluded = {b"content-type", b"content-length", *(name for name, _ in headers)}
        headers += [(name, value) for name, value in defaults if name not in excluded]
        message = {**message, "headers": headers}
    await send(message)


def _get_status(refusal: CheckResult) -> int:
    return 503 if refusal.source is _UNAVAILABLE else 429


@lru_cache(maxsize=4096)
def _build_cacheable_parts(
    check: Check, index: int, refusal_type: str, retry_after: int | None, documentation: str | None
) -> tuple[list[Header], bytes]:
    unit = "unit" if check.rules[index].metered else "request"
    error = {
        "type": refusal_type,
        "message": _format_message(
            check.steps[index].policy.limit, unit, refusal_type, retry_after
        ),
        "retryAfter": retry_after,
    } | ({"documentation": documentation} if documentation else {})
    body = json.dumps({"error": error}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if retry_after is not None:
        headers.append((b"retry-after", b"%d" % retry_after))
    return [*headers, *_CONSTANT_HEADERS], body


def _format_message(limit: Algorithm, unit: str, refusal_type: str, retry_after: int | None) -> str:
    if limit.holds_slot:
        limit_text = f"{_format_quantity(limit.amount, 'request')} at once"
    else:
        limit_text = f"{_format_quantity(limit.amount, unit)} per {limit.span}"
    if retry_after is None:
        return f"This request can never fit the limit of {limit_text}."
    reason = {
        "limiter_unavailable": "Limits cannot be checked just now.",
        "banned": f"Blocked for going over the limit of {limit_text}.",
    }.get(refusal_type, f"Limit of {limit_text} reached.")
    return f"{reason} Try again in {_format_quantity(retry_after, 'second')}."


def _format_quantity(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class RateLimitExceeded(HTTPException):
    """A refusal. Raised in an endpoint or a dependency, it becomes the standard response."""

    def __init__(self, responder: RefusalResponder, result: CheckResult) -> None:
        # The default handler reads none of `HTTPException`'s fields, so they are built lazily.
        self._responder, self._result = responder, result
        self._status_code = _get_status(result)

    @property
    def decision(self) -> Decision:
        """The decision that refused the request."""
        return build_decision((self._result,))

    @cached_property
    def detail(self) -> str:  # type: ignore[override]
        """The message in the response's body."""
        _, body = self._response
        return str(json.loads(body)["error"]["message"])

    @cached_property
    def headers(self) -> dict[str, str]:  # type: ignore[override]
        """The response's headers, except those that describe its body."""
        headers, _ = self._response
        return {
            name.decode(): value.decode()
            for name, value in headers
            if not name.startswith(b"content")
        }

    @property
    def status_code(self) -> int:
        """429, or 503 for an outage."""
        # Starlette reads this just before it looks up a handler. `acquire` raises with no access
        # to the request, so this is the only point at which the handler can be registered.
        set_default_exception_handler(self, _handle_refusal)
        return self._status_code

    @status_code.setter
    def status_code(self, status: int) -> None:
        self._status_code = status

    async def __call__(
        self, scope: Scope, receive: Receive, send: Send, connection: HTTPConnection | None = None
    ) -> None:
        """Send the response. `connection` is passed to `on_refusal`."""
        context = scope.get(CONTEXT_KEY)
        results = () if context is None else context.results
        if not (results and results[-1] is self._result):
            results += (self._result,)
            if context is not None:
                context.results = results  # A middleware adds the headers from these.
        await self._responder.send_refusal(results, scope, receive, send, connection)
        if isinstance(connection, Request):
            await connection.close()  # A rule's function may have parsed a form with files.

    @cached_property
    def _response(self) -> tuple[list[Header], bytes]:
        return self._responder.build_response([self._result])


async def _handle_refusal(connection: HTTPConnection, refusal: RateLimitExceeded) -> ASGIApp | None:
    if isinstance(connection, WebSocket):
        if connection.application_state == WebSocketState.CONNECTED:
            reason = refusal.detail[:_MAX_CLOSE_REASON_LENGTH]
            await connection.close(_CLOSE_CODE_TRY_AGAIN_LATER, reason)
        if connection.application_state != WebSocketState.CONNECTING:
            return None
    return partial(refusal, connection=connection)
