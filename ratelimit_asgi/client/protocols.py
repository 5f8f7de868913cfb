"""The parts of the httpx and httpx2 interfaces that the client uses.

The two libraries have the same interface but unrelated classes, and neither is a dependency.
Streams, responses and transports list both their blocking and their async methods; a runtime
calls only its own half.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Protocol


class URL(Protocol):
    """A request's URL."""

    @property
    def netloc(self) -> bytes: ...


class Headers(Protocol):
    """A response's case-insensitive headers."""

    @property
    def raw(self) -> list[tuple[bytes, bytes]]: ...
    def __contains__(self, name: str) -> bool: ...


class ByteStream(Protocol):
    """A response's undecoded body."""

    def __iter__(self) -> Iterator[bytes]: ...
    def __aiter__(self) -> AsyncIterator[bytes]: ...
    def close(self) -> None: ...
    async def aclose(self) -> None: ...


class Request(Protocol):
    """An outgoing request."""

    @property
    def method(self) -> str: ...
    @property
    def url(self) -> URL: ...
    @property
    def stream(self) -> object: ...


class Response(Protocol):
    """A response whose body may still be unread."""

    status_code: int
    headers: Headers
    stream: ByteStream
    is_closed: bool

    @property
    def content(self) -> bytes: ...
    def close(self) -> None: ...
    async def aclose(self) -> None: ...


class Transport(Protocol):
    """The inner transport, which sends the requests."""

    def handle_request(self, request: Request) -> Response: ...
    def close(self) -> None: ...
    def __enter__(self) -> object: ...
    def __exit__(self, *exc_info: object) -> None: ...
    async def handle_async_request(self, request: Request) -> Response: ...
    async def aclose(self) -> None: ...
    async def __aenter__(self) -> object: ...
    async def __aexit__(self, *exc_info: object) -> None: ...
