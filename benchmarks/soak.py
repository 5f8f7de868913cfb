"""Runs ten minutes of rotating clients, disconnects and Redis restarts against uvicorn."""

import asyncio
import gc
import logging
import os
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator
from itertools import count

import httpx2
import psutil
import uvloop
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from benchmarks.harness import format_address, print_table
from ratelimit_asgi import (
    Charge,
    Concurrency,
    LeakyBucket,
    Limiter,
    RateLimitMiddleware,
    Rule,
    keys,
)
from ratelimit_asgi.dashboard import Dashboard
from tests.support.servers import RedisServer, run_uvicorn_process

DURATION_MINUTES = 10
SLOTS = Concurrency(8, queue=8, max_wait=1)


def create_app() -> FastAPI:
    """Return the app under test, on the store in the environment variable `STORE`."""
    logging.disable(logging.WARNING)
    limiter = Limiter(os.environ["STORE"], trusted_proxies=1)
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="20/second", exempt="/state")
    app.mount("/dashboard", Dashboard(limiter, authorize=lambda connection: False))

    @app.get("/stream")
    @limiter.limit(Rule(SLOTS, key=keys.everyone, name="slots"), Rule("50/second", cost=5))
    async def stream(request: Request) -> StreamingResponse:
        async def generate_chunks() -> AsyncGenerator[bytes]:
            try:
                for _ in range(3):
                    await asyncio.sleep(0.01)
                    yield b"chunk"
            finally:
                Charge.of(request).settle(3)

        return StreamingResponse(generate_chunks())

    @app.get("/queue", dependencies=[limiter.depends(LeakyBucket("50/second", queue=3))])
    async def queue() -> None: ...

    @app.get("/login")
    @limiter.limit("2/second", count_if=lambda status: random.random() < 0.5, ban="2 seconds")
    async def login() -> None: ...

    @app.get("/state")
    async def get_state() -> list[object]:
        gc.collect()
        process, slots = psutil.Process(), await limiter.peek(SLOTS, keys.everyone, "slots")
        return [
            process.memory_info().rss / 2**20,
            len(gc.get_objects()),
            len(asyncio.all_tasks()),
            process.num_fds(),
            slots.limit - slots.remaining,
        ]

    return app


async def send_requests_until(
    deadline: float, port: int, request_ids: count[int], statuses: Counter[str]
) -> None:
    """Send requests until `deadline` (monotonic seconds), and count the results in `statuses`."""
    while time.monotonic() < deadline:
        client = next(request_ids) // 30
        path = random.choice(["/stream", "/queue", "/login", f"/missing/{client}"])
        address = format_address(client)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"Host: soak\r\nConnection: close\r\nX-Forwarded-For: {address}"
        writer.write(f"GET {path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
        if random.random() < 0.2:
            await asyncio.sleep(random.uniform(0, 0.03))
            statuses["disconnected"] += 1
        else:
            statuses[(await reader.read())[9:12].decode()] += 1
        writer.close()
        await asyncio.sleep(0.02)


async def run_soak(server: RedisServer, url: str) -> list[list[object]]:
    """Load the app at `url`, restarting `server` every minute. Return one row per minute."""
    rows, request_ids, statuses = [], count(), Counter[str]()
    for minute in range(1, DURATION_MINUTES + 1):
        deadline, port = time.monotonic() + 58, httpx2.URL(url).port
        client_tasks = asyncio.gather(
            *[send_requests_until(deadline, port, request_ids, statuses) for _ in range(32)]
        )
        await asyncio.sleep(20)
        server.kill()
        await asyncio.sleep(5)
        server.start()
        await client_tasks
        await asyncio.sleep(2)
        rows.append([minute, statuses.total(), *httpx2.get(f"{url}/state").json()])
    print(f"\nResponses: {dict(statuses)}")
    return rows


def print_report(server: RedisServer) -> None:
    """Print the server's resource usage after each minute of the soak."""
    flags = "--factory", "--no-proxy-headers"
    with run_uvicorn_process(
        "benchmarks.soak:create_app", *flags, env={"STORE": server.url}
    ) as url:
        print_table(
            "The idle server after each minute of the soak",
            [
                "Minute",
                "Requests",
                "MiB",
                "Objects",
                "Tasks",
                "Open files and sockets",
                "Held slots",
            ],
            uvloop.run(run_soak(server, url)),
        )
