"""`limit=`, against a host that sends no limit headers."""

import asyncio
import math
from collections import defaultdict
from time import monotonic

import httpx2
import pytest

from ratelimit_asgi import Limiter, TokenBucket
from ratelimit_asgi.client import AsyncPoliteTransport, PoliteTransport
from tests.client.simulated_server import SimulatedServer


class RecordingTransport:
    """An inner transport that records each host's send times. Its clients share one limiter."""

    def __init__(self, clock):
        self.clock = clock
        self.limiter = Limiter("memory://", clock=clock.get_unix_time)
        self.send_times = defaultdict(list)
        self.statuses = []

    async def handle_async_request(self, request):
        self.send_times[request.url.host].append(round(self.clock.now, 3))
        status = self.statuses.pop() if self.statuses else 200
        return httpx2.Response(status, headers={"Retry-After": "0"})

    def create_client(self, limit, **options):
        transport = AsyncPoliteTransport(self, limit=limit, limiter=self.limiter, **options)
        return httpx2.AsyncClient(transport=transport)

    def send_requests(self, clients, hosts):
        """Request each of `hosts` from each of `clients`, and return the send times by host."""

        async def main():
            await asyncio.gather(
                *(client.get(f"http://{host}/") for client in clients for host in hosts)
            )

        self.clock.run_coroutine(main())
        return self.send_times


@pytest.fixture
def recorder(clock):
    return RecordingTransport(clock)


@pytest.mark.parametrize(
    ("limit", "expected_times"),
    [
        ("10/second", [0, 0.105, 0.21, 0.315, 0.42]),
        ("3 per minute; 10 per second", [0, 0.105, 0.21, 63, 63.105]),
        (TokenBucket("10/second", burst=3), [0, 0, 0, 0.1, 0.2]),
    ],
    ids=str,
)
def test_requests_are_evenly_spaced_below_limit(recorder, limit, expected_times):
    assert recorder.send_requests([recorder.create_client(limit)], "aaaaa") == {"a": expected_times}


def test_hosts_are_paced_independently(recorder):
    send_times = recorder.send_requests([recorder.create_client("1/second")], "aabb")
    assert send_times == {"a": [0, 1.05], "b": [0, 1.05]}


def test_transports_with_one_limiter_share_rate(recorder):
    clients = [recorder.create_client("1/second", concurrency=2) for _ in range(2)]
    assert recorder.send_requests(clients, "aa") == {"a": [0, 1.05, 2.1, 3.15]}


def test_connection_latency_causes_no_refusal(clock):
    server = SimulatedServer(clock, "10/second", headers="none")
    limiter = Limiter("memory://", clock=clock.get_unix_time)

    class SlowConnectTransport:
        last_used_at = -math.inf

        async def handle_async_request(self, request):
            await asyncio.sleep(0.2 if clock.now - self.last_used_at > 5 else 0)
            self.last_used_at = clock.now
            return await server.handle_async_request(request)

    async def run_worker():
        transport = AsyncPoliteTransport(SlowConnectTransport(), limit="10/second", limiter=limiter)
        client = httpx2.AsyncClient(transport=transport)
        for _ in range(2):
            await asyncio.gather(*(client.get("http://a/") for _ in range(10)))
            await asyncio.sleep(20)

    async def main():
        await asyncio.gather(*(run_worker() for _ in range(4)))

    clock.run_coroutine(main())
    assert server.refusal_count == 0
    assert clock.now < 40 + 1.15 * 80 * 0.105


def test_retry_is_paced(recorder):
    recorder.statuses = [429]
    assert recorder.send_requests([recorder.create_client("1/second")], "a") == {"a": [0, 1.05]}


def test_cancelled_request_does_not_block_queue(recorder, clock):
    client = recorder.create_client("1/second", concurrency=1)

    async def main():
        tasks = [asyncio.create_task(client.get("http://a/")) for _ in range(3)]
        await asyncio.sleep(0.5)
        tasks[1].cancel()
        await asyncio.wait(tasks)

    clock.run_coroutine(main())
    first, second = recorder.send_times["a"]
    assert first == 0
    assert 1.05 <= second <= 2.1


def test_blocking_transport_is_paced_by_default_limiter():
    server = httpx2.MockTransport(lambda request: httpx2.Response(200))
    client = httpx2.Client(transport=PoliteTransport(server, limit="20/second"))
    start_time = monotonic()
    for _ in range(5):
        client.get("http://api.test/")
    assert monotonic() - start_time >= 0.2
