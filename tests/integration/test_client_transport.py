"""The transport on real sockets and real time. Run with -s to print the measurements."""

import asyncio
import subprocess
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import httpx
import httpx2
import pytest

from ratelimit_asgi import Limiter
from ratelimit_asgi.client import AsyncPoliteTransport, PoliteTransport
from tests.support.servers import (
    ROOT,
    find_free_port,
    find_program,
    run_server,
    run_uvicorn_process,
)

NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    limit_req_zone $http_x_api_key zone=callers:1m rate=20r/s;
    limit_req_status 429;
    server {
        listen 127.0.0.1:%d;
        location /strict { limit_req zone=callers; empty_gif; }
        location /burst { limit_req zone=callers burst=10 nodelay; empty_gif; }
    }
}
"""


class StatusRecorder:
    """An inner transport that records every response's status, including those that are retried."""

    def __init__(self, transport):
        self.transport = transport
        self.statuses = []

    def handle_request(self, request):
        return self._record_status(self.transport.handle_request(request))

    async def handle_async_request(self, request):
        return self._record_status(await self.transport.handle_async_request(request))

    def _record_status(self, response):
        self.statuses.append(response.status_code)
        return response


class BatchResult(NamedTuple):
    """Counts by status: of the responses that callers received, and of all attempts."""

    final_statuses: Counter
    attempt_statuses: Counter


def build_result(responses, recorder):
    final_statuses = Counter(response.status_code for response in responses)
    return BatchResult(final_statuses, Counter(recorder.statuses))


def send_from_threads(library, url, request_count, api_key, **options):
    """Send `request_count` concurrent requests through a `PoliteTransport` with `options`."""
    with library.HTTPTransport() as inner, ThreadPoolExecutor(min(request_count, 20)) as pool:
        recorder = StatusRecorder(inner)
        transport = PoliteTransport(recorder, **options)
        client = library.Client(transport=transport, headers={"X-API-Key": api_key}, timeout=60)
        return build_result(pool.map(client.get, [url] * request_count), recorder)


def send_from_tasks(library, url, request_count, api_key, **options):
    """Like `send_from_threads`, through an `AsyncPoliteTransport`."""

    async def main():
        async with library.AsyncHTTPTransport() as inner:
            recorder = StatusRecorder(inner)
            transport = AsyncPoliteTransport(recorder, **options)
            headers = {"X-API-Key": api_key}
            client = library.AsyncClient(transport=transport, headers=headers, timeout=60)
            responses = await asyncio.gather(*(client.get(url) for _ in range(request_count)))
        return build_result(responses, recorder)

    return asyncio.run(main())


def measure_batch(send_batch, library, url, request_count, **options):
    """Send a batch with a new API key, print its statistics, and return its `BatchResult`."""
    start_time = time.monotonic()
    result = send_batch(library, url, request_count, uuid.uuid4().hex, **options)
    duration = time.monotonic() - start_time
    refusal_count = result.attempt_statuses[429]
    print(f"\n{url}: {request_count} calls, {refusal_count} refused, {duration:.2f} s")
    return result


def send_paced_batch(send_batch, url, api_key, store_url):
    limiter = Limiter(store_url, timeout=30)
    return send_batch(httpx2, url, 50, api_key, limit="100/2s", limiter=limiter)


@pytest.fixture(scope="module")
def server_url():
    target = "tests.integration.apps.client_target:app"
    with run_uvicorn_process(target, "--lifespan", "off") as url:
        yield url


@pytest.fixture(scope="module")
def nginx_url(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("nginx"), find_free_port()
    (directory / "nginx.conf").write_text(NGINX_CONFIG % port)
    command = [find_program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "error.log"]
    with run_server(command, port):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def scenarios(server_url, nginx_url):
    """A future for each scenario, by name. They run concurrently, because they mostly sleep."""
    example = [sys.executable, ROOT / "examples/polite_client.py", f"{server_url}/2", "4"]
    with ThreadPoolExecutor(6) as pool:
        submit = partial(pool.submit, measure_batch)
        submit_capped = partial(submit, concurrency=5)
        yield {
            "threads": submit(send_from_threads, httpx2, f"{server_url}/2", 4),
            "tasks": submit(send_from_tasks, httpx, f"{server_url}/2", 4),
            "large-batch": submit_capped(send_from_threads, httpx, f"{server_url}/200", 2000),
            "nginx-strict": submit_capped(send_from_threads, httpx2, f"{nginx_url}/strict", 60),
            "nginx-burst": submit_capped(send_from_tasks, httpx2, f"{nginx_url}/burst", 60),
            "example": pool.submit(subprocess.run, example, capture_output=True, text=True),
        }


@pytest.fixture(params=["shared", "redis"])
def store_url(request, tmp_path):
    if request.param == "shared":
        return f"shared://{tmp_path}/counts"
    return request.getfixturevalue("redis_process").url


# This test is sensitive to CPU load, so it runs before `scenarios` starts.
def test_four_processes_that_share_store_are_never_refused(server_url, store_url):
    arguments = f"{server_url}/100", uuid.uuid4().hex, store_url
    with ProcessPoolExecutor(4) as pool:
        futures = [
            pool.submit(send_paced_batch, send_batch, *arguments)
            for send_batch in [send_from_threads, send_from_tasks] * 2
        ]
        assert [future.result().attempt_statuses for future in futures] == [{200: 50}] * 4


@pytest.mark.parametrize("name", ["threads", "tasks"])
def test_four_callers_at_two_per_window_send_at_most_six_requests(scenarios, name):
    result = scenarios[name].result()
    assert result.final_statuses == {200: 4}
    assert result.attempt_statuses.total() <= 6


def test_example_retries_until_all_requests_succeed(scenarios):
    process = scenarios["example"].result()
    assert process.returncode == 0, process.stderr
    assert [line.split()[0] for line in process.stdout.splitlines()] == ["200"] * 4
    assert "answered 429" in process.stderr


@pytest.mark.parametrize("library", [httpx, httpx2], ids=lambda library: library.__name__)
def test_default_inner_transport_matches_library(server_url, library):
    headers = {"X-API-Key": uuid.uuid4().hex}

    async def main():
        async with library.AsyncClient(transport=AsyncPoliteTransport(concurrency=1)) as client:
            return [await client.get(f"{server_url}/quota", headers=headers) for _ in range(2)]

    with library.Client(transport=PoliteTransport()) as client:
        assert client.get(server_url).text == "ok"
        with pytest.raises(library.ConnectError):
            client.get(f"http://127.0.0.1:{find_free_port()}")
    first, second = asyncio.run(main())
    assert (first.text, second.json()["error"]["type"]) == ("ok", "quota_exceeded")
    assert second.elapsed.total_seconds() > 0


def test_nginx_refusal_has_no_limit_headers(nginx_url):
    with httpx2.Client(headers={"X-API-Key": "unthrottled"}, trust_env=False) as client:
        responses = (client.get(f"{nginx_url}/strict") for _ in range(200))
        refusal = next(response for response in responses if response.status_code == 429)
    assert not [name for name in refusal.headers if "retry" in name or "limit" in name]


@pytest.mark.parametrize("name", ["nginx-burst", "nginx-strict"])
def test_all_requests_to_nginx_succeed(scenarios, name):
    result = scenarios[name].result()
    assert result.final_statuses == {200: 60}
    assert 0 < result.attempt_statuses[429] <= 30


def test_2000_requests_succeed_without_configured_limit(scenarios):
    """tests/client/test_concurrent_requests.py checks the duration, on a virtual clock."""
    result = scenarios["large-batch"].result()
    assert result.final_statuses == {200: 2000}
    assert result.attempt_statuses[429] < 100
