"""The public transports, for httpx and httpx2 clients."""

import math
import threading
from collections.abc import Coroutine
from types import ModuleType
from typing import Any, ClassVar, Self, cast

from ratelimit_asgi._support.validation import require_seconds
from ratelimit_asgi.algorithms import Limit
from ratelimit_asgi.algorithms.rates import require_integer
from ratelimit_asgi.client.bodies import get_library
from ratelimit_asgi.client.pacing import Pacer
from ratelimit_asgi.client.protocols import Request, Response, Transport
from ratelimit_asgi.client.retry_handler import RetryHandler
from ratelimit_asgi.client.runtime import AsyncRuntime, BlockingRuntime, Runtime, run_without_loop
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.limiter import Limiter


# Deriving from Any lets type checkers accept these as the transport of either library.
class _BaseTransport(Any):  # type: ignore[misc]
    """The options and the inner transport, for both the blocking and the async class."""

    _runtime: ClassVar[Runtime]
    _default_class_name: ClassVar[str]
    _send_method_name: ClassVar[str]

    def __init__(
        self,
        transport: object = None,
        *,
        retries: int = 5,
        max_wait: float | None = 60,
        concurrency: int | None = None,
        limit: Limit | None = None,
        limiter: Limiter | None = None,
    ) -> None:
        """Validate the options, and raise `ConfigError` for an invalid one.

        Args:
            transport: The httpx or httpx2 transport that sends the requests. `None` uses the
                library's default.
            retries: The maximum number of retries of one request.
            max_wait: The maximum single delay, in seconds, that a server may request. `None`
                accepts any delay and caps it at one hour.
            concurrency: The maximum number of requests in flight across all hosts, each until
                its response is read or closed. `None` is unlimited.
            limit: A rate, such as "10/second", at which to pace each host. `None` disables pacing.
            limiter: The `Limiter` that counts `limit`. Processes that share its store share the
                rate. `None` creates one.
        """
        if transport is not None and not hasattr(transport, self._send_method_name):
            raise ConfigError(
                f"transport must have a {self._send_method_name} method, got "
                f"{type(transport).__name__}; pass a transport such as "
                f"httpx.{self._default_class_name}(), and other options by keyword"
            )
        if limiter is not None and limit is None:
            raise ConfigError("limiter requires a limit; add one, such as limit='10/second'")
        if concurrency is not None:
            require_integer(concurrency, "concurrency", minimum=1)
        self._retry_handler = RetryHandler(
            self._runtime,
            require_integer(retries, "retries"),
            math.inf if max_wait is None else require_seconds(max_wait, "max_wait"),
            concurrency,
            None if limit is None else Pacer(limit, limiter),
        )
        self._concurrency = concurrency
        self._supplied_transport = cast("Transport | None", transport)
        self._default_transports: dict[ModuleType, Transport] = {}
        self._lock = threading.Lock()

    def _send_request(self, request: Request) -> Coroutine[object, None, Response]:
        transport = self._supplied_transport
        if transport is None:
            transport = self._get_default_transport(get_library(request))
        return self._retry_handler.send_request(transport, request)

    def _get_default_transport(self, library: ModuleType) -> Transport:
        """Return the default transport of `library`, which is unknown until the first request."""
        with self._lock:
            if library not in self._default_transports:
                options = {}
                if self._concurrency:
                    # A request queued in the connection pool would bypass a later pause.
                    options["limits"] = library.Limits(
                        max_connections=None, max_keepalive_connections=self._concurrency
                    )
                self._default_transports[library] = getattr(library, self._default_class_name)(
                    **options
                )
            return self._default_transports[library]

    def _get_inner_transports(self) -> list[Transport]:
        return (
            list(self._default_transports.values())
            if self._supplied_transport is None
            else [self._supplied_transport]
        )


class PoliteTransport(_BaseTransport):
    """A transport for `Client` that throttles requests and retries refusals.

    It is thread-safe.
    """

    _runtime = BlockingRuntime()
    _default_class_name = "HTTPTransport"
    _send_method_name = "handle_request"

    def handle_request(self, request: Request) -> Any:
        """Send `request`, and return the final response, of the same library's class."""
        return run_without_loop(self._send_request(request))

    def close(self) -> None:
        """Close the inner transport."""
        for transport in self._get_inner_transports():
            transport.close()

    def __enter__(self) -> Self:
        if self._supplied_transport is not None:
            self._supplied_transport.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        for transport in self._get_inner_transports():
            transport.__exit__(*exc_info)


class AsyncPoliteTransport(_BaseTransport):
    """A transport for `AsyncClient` that throttles requests and retries refusals.

    The tasks of one event loop may share an instance.
    """

    _runtime = AsyncRuntime()
    _default_class_name = "AsyncHTTPTransport"
    _send_method_name = "handle_async_request"

    async def handle_async_request(self, request: Request) -> Any:
        """Send `request`, and return the final response, of the same library's class."""
        return await self._send_request(request)

    async def aclose(self) -> None:
        """Close the inner transport."""
        for transport in self._get_inner_transports():
            await transport.aclose()

    async def __aenter__(self) -> Self:
        if self._supplied_transport is not None:
            await self._supplied_transport.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for transport in self._get_inner_transports():
            await transport.__aexit__(*exc_info)
