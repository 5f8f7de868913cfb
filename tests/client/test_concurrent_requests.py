"""Concurrent requests: host pauses, remaining capacity and `concurrency=`."""

import asyncio
import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx2
import pytest

from ratelimit_asgi import FixedWindow, LeakyBucket, SlidingWindow, TokenBucket
from ratelimit_asgi.client import AsyncPoliteTransport, PoliteTransport
from ratelimit_asgi.client.capacity_tracker import INITIAL_CAPACITY
from tests.client.simulated_server import SimulatedServer

URL = "http://api.test/"


def create_async_client(handle_request, library=httpx2, **options):
    transport = AsyncPoliteTransport(library.MockTransport(handle_request), **options)
    return library.AsyncClient(transport=transport)


def create_random_latency():
    rng = random.Random(1)
    return lambda: rng.uniform(0, 0.004)


@pytest.mark.parametrize("concurrency", [None, 1])
def test_refusal_pauses_only_its_host_and_retry_is_sent_first(clock, concurrency):
    requests = []

    async def handle_request(request):
        requests.append((request.url.path, int(clock.now)))
        await asyncio.sleep(0.1)
        return httpx2.Response(200 if requests[1:] else 429, headers={"Retry-After": "10"})

    async def main():
        client = create_async_client(handle_request, concurrency=concurrency)

        async def send_after(url, delay):
            await asyncio.sleep(delay)
            await client.get(url)

        # With one permit, the second request is already queued when the refusal arrives.
        second = send_after(f"{URL}second", 0.05 if concurrency else 1)
        await asyncio.gather(
            send_after(f"{URL}first", 0), second, send_after("http://other.test/other", 2)
        )

    clock.run_coroutine(main())
    assert requests == [("/first", 0), ("/other", 2), ("/first", 10), ("/second", 10)]


def test_requests_in_flight_count_against_remaining_capacity(clock):
    server = SimulatedServer(clock, "50/minute", get_latency=create_random_latency())
    assert clock.run_coroutine(server.send_requests(200)) == 200
    assert server.refusal_count == 0
    assert 180 < clock.now < 181


@pytest.mark.parametrize(
    ("limit", "min_duration", "refusal_count"),
    [
        ("200/second", 9, 0),
        (FixedWindow("200/second"), 9, 0),
        (SlidingWindow("200/second"), 10, 1),
        (TokenBucket("200/second"), 9, 0),
        (TokenBucket("200/second", burst=30), 9.85, 0),
        (LeakyBucket("200/second"), 9.99, 0),
    ],
    ids=str,
)
def test_per_second_limit_is_almost_fully_used(clock, limit, min_duration, refusal_count):
    server = SimulatedServer(clock, limit, get_latency=create_random_latency())
    assert clock.run_coroutine(server.send_requests(2000, concurrency=5)) == 2000
    assert server.refusal_count == refusal_count
    assert min_duration <= clock.now < 1.15 * min_duration


def test_request_that_exceeds_capacity_is_not_retried(clock):
    server = SimulatedServer(clock, "0/second")
    assert clock.run_coroutine(server.send_requests(1)) == 0
    assert server.refusal_count == 1


def test_stale_headers_of_slow_endpoint_do_not_throttle_requests(clock):
    server = SimulatedServer(clock, "10/second", processing_time=5)
    assert clock.run_coroutine(server.send_requests(300)) == 300
    assert server.refusal_count == INITIAL_CAPACITY - 10
    assert clock.now < 40


@pytest.mark.parametrize("headers", ["x-ratelimit", "retry-after", "none"])
@pytest.mark.parametrize("concurrency", [5, None])
def test_all_requests_succeed_with_fewer_limit_headers(clock, headers, concurrency):
    server = SimulatedServer(clock, "200/second", headers, create_random_latency())
    assert clock.run_coroutine(server.send_requests(2000, concurrency=concurrency)) == 2000
    assert server.refusal_count < 200
    assert clock.now < 21


def test_wrong_refill_estimate_is_not_repeated(clock):
    """The headers suggest a small bucket, but the server blocks for the full second."""
    statuses, unblock_at = [], 0

    def handle_request(request):
        nonlocal unblock_at
        statuses.append(200 if clock.now >= unblock_at else 429)
        if statuses[-1] == 200:
            unblock_at = clock.now + 1
        headers = {"RateLimit": "api;a=0;w=1", "RateLimit-Policy": "api;q=10;w=1"}
        return httpx2.Response(statuses[-1], headers=headers)

    client = httpx2.Client(transport=PoliteTransport(httpx2.MockTransport(handle_request)))
    for _ in range(10):
        client.get(URL)
    assert statuses == [200, 200, 429] + [200] * 8


def test_slow_start_reaches_full_rate_on_unlimited_host(clock):
    send_times = []

    async def handle_request(request):
        send_times.append(round(clock.now, 1))
        await asyncio.sleep(0.1)
        return httpx2.Response(200)

    async def main():
        client = create_async_client(handle_request)
        await asyncio.gather(*(client.get(URL) for _ in range(400)))

    clock.run_coroutine(main())
    assert send_times.count(0) == INITIAL_CAPACITY
    assert send_times[-1] <= 0.5


def test_concurrency_applies_across_all_hosts(clock):
    async def handle_request(request):
        await asyncio.sleep(1)
        return httpx2.Response(200)

    async def main():
        client = create_async_client(handle_request, concurrency=3)
        await asyncio.gather(*(client.get(f"http://{index % 4}.test/") for index in range(12)))

    clock.run_coroutine(main())
    assert clock.now == 4


def test_streamed_response_holds_permit_until_closed(library, clock):
    async def generate_chunks():
        yield b"one"
        yield b"two"

    async def main():
        client = create_async_client(
            lambda request: library.Response(200, content=generate_chunks()), library, concurrency=1
        )
        async with client.stream("GET", URL):
            other = asyncio.create_task(client.get(URL))
            await asyncio.sleep(5)
            assert not other.done()
        assert (await other).content == b"onetwo"

    clock.run_coroutine(main())


@pytest.mark.parametrize("seed", range(5))
def test_cancellations_and_errors_leak_no_permit(library, clock, seed):
    rng = random.Random(seed)
    inject_faults = True

    async def sleep_or_fail():
        await asyncio.sleep(rng.choice([0, 0.25, 0.5]))
        if rng.random() < 0.1:
            raise library.ReadError("failed")

    class FaultyStream(library.AsyncByteStream):
        async def __aiter__(self):
            await sleep_or_fail()
            yield b"body"

        async def aclose(self):
            await sleep_or_fail()

    class FaultyTransport:
        async def handle_async_request(self, request):
            if not inject_faults:
                await asyncio.sleep(1)
                return library.Response(200)
            await sleep_or_fail()
            headers = {"Retry-After": "1", "RateLimit": f"api;a={rng.randrange(9)};w=1"}
            return library.Response(
                rng.choice([200, 200, 429]), headers=headers, stream=FaultyStream()
            )

    transport = AsyncPoliteTransport(FaultyTransport(), concurrency=3)
    client = library.AsyncClient(transport=transport)

    async def send_with_timeout():
        # Multiples of 0.25 s make cancellations coincide with permit transfers.
        await asyncio.sleep(rng.randrange(200) / 4)
        with contextlib.suppress(TimeoutError, library.ReadError):
            async with asyncio.timeout(rng.randrange(12) / 4):
                return await client.get(f"http://{rng.randrange(3)}.test/")

    async def main():
        nonlocal inject_faults
        responses = await asyncio.gather(*(send_with_timeout() for _ in range(300)))
        assert 0 < responses.count(None) < 300
        inject_faults = False
        await asyncio.sleep(5)
        start_time = clock.now
        await asyncio.gather(*(client.get(f"http://{index % 3}.test/") for index in range(12)))
        assert clock.now - start_time == pytest.approx(4)

    clock.run_coroutine(main())


def test_anyio_cancel_scope_releases_permit(clock):
    async def handle_request(request):
        await asyncio.sleep(10)
        return httpx2.Response(200)

    async def main():
        client = create_async_client(handle_request, concurrency=1)
        with anyio.move_on_after(1):
            await client.get(URL)
        await client.get(URL)

    clock.run_coroutine(main())
    assert clock.now == 11


def test_keyboard_interrupt_releases_permit(clock):
    outcomes = [httpx2.Response(200), KeyboardInterrupt]

    def handle_request(request):
        if (outcome := outcomes.pop()) is KeyboardInterrupt:
            raise outcome
        return outcome

    transport = PoliteTransport(httpx2.MockTransport(handle_request), concurrency=1)
    client = httpx2.Client(transport=transport)
    with pytest.raises(KeyboardInterrupt):
        client.get(URL)
    assert client.get(URL).status_code == 200


def test_threads_use_exactly_the_configured_concurrency(library):
    barrier, semaphore = threading.Barrier(4), threading.Semaphore(4)

    def handle_request(request):
        assert semaphore.acquire(blocking=False), "a fifth request is in flight"
        barrier.wait(60)
        semaphore.release()
        if request.url.path == "/fail":
            raise library.ConnectError("failed")
        return library.Response(200, content=iter([b"body"]))

    transport = PoliteTransport(library.MockTransport(handle_request), concurrency=4)
    client = library.Client(transport=transport)

    def send_request(index):
        try:
            return client.get(f"http://{index % 3}.test/{'' if index % 5 else 'fail'}").text
        except library.ConnectError:
            return "failed"

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(send_request, range(400)))
    assert results == ["failed", "body", "body", "body", "body"] * 80
