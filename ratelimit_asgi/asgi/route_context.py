"""The context of a request that no middleware wraps, so that its route must finish it."""

import copy
from contextlib import AsyncExitStack
from types import TracebackType
from typing import override

from starlette.background import BackgroundTask, BackgroundTasks
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
lazy from fastapi.exceptions import RequestValidationError

from ratelimit_asgi._support.introspection import clear_cached_headers, push_exit_callback

from .context import RequestContext
from .headers import add_limit_headers, get_limit_headers
from .responses import RateLimitExceeded


class RouteContext(RequestContext):
    """Takes the status from, and adds the headers to, whatever the endpoint returns or raises.

    On FastAPI, `injected_response` is the `response` parameter, whose headers are sent with an
    endpoint's data, and `None` on Starlette. `unwatched_stack` is FastAPI's exit stack, if
    `exit_route` is to be added to it only by `watch_exit`.
    """

    __slots__ = ("_unwatched_stack", "injected_response")

    default_status = 200
    """The status of the route's data responses."""

    def __init__(
        self,
        injected_response: Response | None = None,
        unwatched_stack: AsyncExitStack | None = None,
    ) -> None:
        self.is_finished, self.results, self.reservations = False, (), ()
        self.injected_response, self._unwatched_stack = injected_response, unwatched_stack

    @override
    def is_active(self, response: Response) -> bool:
        # An unwatched request may have ended, and its scope be in use for another.
        is_watched = self._unwatched_stack is None
        return not self.is_finished if is_watched else self.injected_response is response

    @override
    def watch_exit(self) -> None:
        if (stack := self._unwatched_stack) is not None:
            self._unwatched_stack = None
            push_exit_callback(stack, self.exit_route)

    async def exit_route(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Finish the request after the endpoint returned, or raised `error`."""
        if error is None and not self.reservations:
            self.is_finished = True
            return
        if isinstance(error, HTTPException):
            self.status = error.status_code
        elif error is not None and not self.status:
            is_invalid = self.injected_response and isinstance(error, RequestValidationError)
            self.status = 422 if is_invalid else 500
        await self.finish()
        if isinstance(error, HTTPException) and not isinstance(error, RateLimitExceeded):
            raise self._add_headers_to_error(error) from error.__cause__

    @override
    def handle_result(self, result: object) -> object:
        """Record the status of a FastAPI endpoint's `result`, and return it with the headers."""
        if self.injected_response is None:
            return result
        if not isinstance(result, Response):
            self.status = self.injected_response.status_code or self.default_status
            return result
        self.status = result.status_code
        response = self._add_headers_to_response(result)
        if self.reservations and response.background:
            # FastAPI calls `exit_route` only after the response's own background task.
            response.background = BackgroundTasks(
                [BackgroundTask(self.finish), response.background]
            )
        return response

    async def finish_starlette_route(self, result: object) -> object:
        """Return a Starlette endpoint's `result` with the headers. Sending it ends the request."""
        if self.reservations and callable(result):
            return _ResponseProxy(result, self)
        # Only a WebSocket endpoint returns no response.
        self.status = getattr(result, "status_code", 101)
        await self.exit_route(None, None, None)
        if self.results and isinstance(result, Response):
            return self._add_headers_to_response(result)
        return result

    @override
    def _will_finish(self) -> bool:
        return not self.is_finished and self._unwatched_stack is None

    def _add_headers_to_response(self, response: Response) -> Response:
        # A copy, as apps return one instance for many requests.
        response = copy.copy(response)
        response.raw_headers = add_limit_headers(response.raw_headers, self.results)
        clear_cached_headers(response)
        return response

    def _add_headers_to_error(self, error: HTTPException) -> HTTPException:
        if not self.results:
            return error
        # A copy, as apps raise one instance for many requests. `copy.copy` would call `__init__`.
        copied = type(error).__new__(type(error), *error.args)
        vars(copied).update(vars(error))
        limit_headers = {
            name.decode(): value.decode() for name, value in get_limit_headers(self.results)
        }
        copied.headers = {
            name: value
            for name, value in (error.headers or {}).items()
            if name.lower() not in limit_headers
        } | limit_headers
        return copied


class _ResponseProxy(Response):
    """Behaves as `response`, and finishes `context` with the last byte that it sends."""

    _response: ASGIApp
    _context: RouteContext

    def __init__(self, response: ASGIApp, context: RouteContext) -> None:
        vars(self).update(_response=response, _context=context)

    def __getattr__(self, name: str) -> object:
        return getattr(self._response, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._response, name, value)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._context.send = send
        try:
            await self._response(scope, receive, self._context.forward_message)
        finally:
            await self._context.finish()
