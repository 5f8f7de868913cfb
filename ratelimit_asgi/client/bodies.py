"""Inspects and wraps request and response bodies, of either httpx or httpx2."""

import json
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache
from types import AsyncGeneratorType, ModuleType
from typing import Self

from ratelimit_asgi.client.protocols import ByteStream, Request, Response
from ratelimit_asgi.client.runtime import Runtime

_MAX_PEEK_LENGTH = 16_384  # bytes
_QUOTA_ERROR_TYPES = ("quota_exceeded", "insufficient_quota")


def get_library(request: Request) -> ModuleType:
    """Return the module, `httpx` or `httpx2`, that `request` belongs to."""
    return _find_library(request.__class__)


@cache
def _find_library(request_class: type) -> ModuleType:
    packages = (base.__module__.partition(".")[0] for base in request_class.__mro__)
    return sys.modules[next(name for name in packages if name in ("httpx", "httpx2"))]


def is_replayable(request: Request) -> bool:
    """Return whether sending `request` again would send the same body."""
    if isinstance(request.stream, get_library(request).ByteStream):
        return True
    # A multipart form rewinds its files. A bare file or iterator would be resent empty.
    if (fields := getattr(request.stream, "fields", None)) is None:
        return False
    files = (getattr(field, "file", b"") for field in fields)
    return all(
        isinstance(file, str | bytes) or (hasattr(file, "seekable") and file.seekable())
        for file in files
    )


class _StreamProxy:
    """Yields `buffered_chunks` and then `stream`. Calls `on_end` at the end, on error or close."""

    def __init__(self, stream: ByteStream, on_end: Callable[[], None]) -> None:
        self.buffered_chunks: list[bytes] = []
        self._stream = stream
        self._iterator: Iterator[bytes] | None = None
        self._async_iterator: AsyncIterator[bytes] | None = None
        self._on_end = on_end

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if self.buffered_chunks:
            return self.buffered_chunks.pop(0)
        try:
            self._iterator = self._iterator or iter(self._stream)
            return next(self._iterator)
        except BaseException:
            self._on_end()
            raise

    async def __anext__(self) -> bytes:
        if self.buffered_chunks:
            return self.buffered_chunks.pop(0)
        try:
            self._async_iterator = self._async_iterator or aiter(self._stream)
            return await anext(self._async_iterator)
        except BaseException:
            self._on_end()
            raise

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._on_end()

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
            iterator = self._async_iterator
            if isinstance(iterator, AsyncGeneratorType) and not iterator.ag_running:
                await iterator.aclose()
        finally:
            self._on_end()


@cache
def _build_proxy_class(library: ModuleType) -> type[_StreamProxy]:
    """Return a subclass of `_StreamProxy` that passes the `isinstance` checks of `library`."""
    return type("StreamProxy", (_StreamProxy, library.SyncByteStream, library.AsyncByteStream), {})


def add_end_callback(request: Request, response: Response, on_end: Callable[[], None]) -> None:
    """Call `on_end`, at least once, when the body of `response` is read, fails or is closed."""
    if response.is_closed:
        on_end()
    else:
        response.stream = _build_proxy_class(get_library(request))(response.stream, on_end)


async def is_permanent_refusal(request: Request, response: Response, runtime: Runtime) -> bool:
    """Return whether the body reports an exhausted quota, or a request that no wait would admit.

    The caller can still read the complete body of `response`.
    """
    library = get_library(request)
    try:
        error = json.loads(await _peek_body(response, library, runtime))["error"]
        return error["type"] in _QUOTA_ERROR_TYPES or (
            error["retryAfter"] is None and "retry-after" not in response.headers
        )
    except ValueError, LookupError, TypeError, RecursionError, library.DecodingError:
        return False


async def _peek_body(response: Response, library: ModuleType, runtime: Runtime) -> bytes:
    """Return the decoded body without consuming it, or `b""` if it exceeds `_MAX_PEEK_LENGTH`."""
    if response.is_closed:
        return response.content
    proxy = response.stream = _build_proxy_class(library)(response.stream, lambda: None)
    raw = b""
    while len(raw) <= _MAX_PEEK_LENGTH and (chunk := await runtime.read_chunk(proxy)) is not None:
        raw += chunk
    proxy.buffered_chunks.append(raw)
    if len(raw) > _MAX_PEEK_LENGTH:
        return b""
    # A temporary response applies `Content-Encoding`.
    copy: Response = library.Response(response.status_code, headers=response.headers, content=raw)
    return copy.content
