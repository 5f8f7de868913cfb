"""The real middleware on a virtual clock, behind simulated network latency."""

import asyncio
from email.utils import formatdate

import httpx2
from starlette.responses import Response

from ratelimit_asgi import Limiter, RateLimitMiddleware
from ratelimit_asgi.client import AsyncPoliteTransport

# The prefixes of the header names that reach the client.
HEADER_PREFIXES = {
    "ietf": (b"retry-after", b"ratelimit"),
    "x-ratelimit": (b"retry-after", b"x-ratelimit"),
    "retry-after": (b"retry-after",),
    "none": (),
}
SCOPE = {"type": "http", "method": "GET", "path": "/", "headers": [], "client": ("127.0.0.1", 1)}


class SimulatedServer:
    """An inner transport that enforces `limit`.

    `get_latency()` is the one-way network latency, and `processing_time` the duration of an
    admitted request. Both are in seconds.
    """

    def __init__(self, clock, limit, headers="ietf", get_latency=lambda: 0.002, processing_time=0):
        self.clock = clock
        self.header_prefixes = HEADER_PREFIXES[headers]
        self.get_latency = get_latency
        self.processing_time = processing_time
        limiter = Limiter("memory://", clock=clock.get_unix_time)
        self.app = RateLimitMiddleware(Response(), limit=limit, limiter=limiter)
        self.refusal_count = 0

    async def handle_async_request(self, request):
        await asyncio.sleep(self.get_latency())
        start, body = await self._call_app()
        is_refused = start["status"] == 429
        self.refusal_count += is_refused
        await asyncio.sleep(self.get_latency() + (0 if is_refused else self.processing_time))
        headers = [(b"date", formatdate(self.clock.get_unix_time(), usegmt=True).encode())]
        for name, value in start["headers"]:
            if name.startswith(self.header_prefixes):
                headers.append((name, value))
        return httpx2.Response(start["status"], headers=headers, content=body["body"])

    async def send_requests(self, request_count, **transport_options):
        """Send `request_count` concurrent requests, and return the number that succeeded."""
        transport = AsyncPoliteTransport(self, **transport_options)
        request = httpx2.Request("GET", "http://api.test/")
        responses = await asyncio.gather(
            *(transport.handle_async_request(request) for _ in range(request_count))
        )
        return sum(response.is_success for response in responses)

    async def _call_app(self):
        """Return the response's ASGI messages. This is much faster than `ASGITransport`."""
        messages = []

        async def send(message):
            messages.append(message)

        await self.app(dict(SCOPE), asyncio.Event().wait, send)
        return messages
