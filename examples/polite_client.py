"""Fetch a URL concurrently through a transport that stays within the server's rate limit.

Start the demo, whose /api/ping allows 5 requests in 10 seconds, and call it 12 times:

    ratelimit-asgi demo --port 8000
    python examples/polite_client.py http://127.0.0.1:8000/api/ping 12

It requires httpx (`pip install httpx`); httpx2 works the same way.
"""

import argparse
import asyncio
import logging
import time

import httpx

from ratelimit_asgi.client import AsyncPoliteTransport


async def fetch_all(url: str, request_count: int) -> None:
    """Send `request_count` concurrent requests to `url`, and print each response's status."""
    start_time = time.monotonic()
    async with httpx.AsyncClient(transport=AsyncPoliteTransport(concurrency=5)) as client:
        for pending_response in asyncio.as_completed(
            [client.get(url) for _ in range(request_count)]
        ):
            response = await pending_response
            print(f"{response.status_code} after {time.monotonic() - start_time:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fetch a URL repeatedly, within its rate limit.")
    parser.add_argument("url")
    parser.add_argument("request_count", type=int)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ratelimit_asgi.client").setLevel(logging.INFO)
    asyncio.run(fetch_all(arguments.url, arguments.request_count))
