"""A minimal keep-alive HTTP client that can address each worker of a server.

The app must send its process ID in `X-Worker`, as `tests.integration.apps.workers` does.
"""

import asyncio
import re
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple


class WorkerResponse(NamedTuple):
    """A response's status, and the ID of the process that sent it."""

    status: int
    worker: int


@asynccontextmanager
async def open_connection(port):
    """Yield an async function that requests a path, always over the same connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def get_path(path):
        writer.write(f"GET {path} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        return WorkerResponse(int(head.split()[1]), int(re.search(rb"x-worker: (\d+)", head)[1]))

    try:
        yield get_path
    finally:
        writer.close()
        # The socket closes in the next loop iteration, and gunicorn does not exit before that.
        await asyncio.sleep(0)


@asynccontextmanager
async def connect_to_each_worker(port, worker_count=4):
    """Yield one `open_connection` function per process ID, once every worker responds."""

    async def connect(stack):
        get_path = await stack.enter_async_context(open_connection(port))
        return (await get_path("/worker")).worker, get_path

    async with asyncio.timeout(90):
        while True:
            async with AsyncExitStack() as stack:
                connections = dict(await asyncio.gather(*[connect(stack) for _ in range(40)]))
                if len(connections) == worker_count:
                    yield connections
                    return
            await asyncio.sleep(0.1)


async def send_to_each_worker(port, path, request_count, worker_count=4):
    """Divide `request_count` requests among the workers concurrently. Return the statuses."""

    async def send_batch(get_path):
        return [(await get_path(path)).status for _ in range(request_count // worker_count)]

    async with connect_to_each_worker(port, worker_count) as connections:
        batches = await asyncio.gather(*map(send_batch, connections.values()))
    return [status for batch in batches for status in batch]
