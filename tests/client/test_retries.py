"""Retries of sequential requests, against scripted responses."""

import gzip
import io
import itertools
import json
import logging
import os

import httpx
import httpx2
import pytest

from ratelimit_asgi.client import AsyncPoliteTransport, PoliteTransport, hosts
from ratelimit_asgi.client.retry_handler import generate_jitter

OK = 200, {}
QUOTA_BODY = json.dumps({"error": {"type": "quota_exceeded"}}).encode()

# For tests that depend on the library's stream classes or on the runtime. Others use one pair.
on_all_transports = pytest.mark.parametrize(
    "server",
    list(itertools.product([httpx, httpx2], ["blocking", "async"])),
    ids=["httpx-blocking", "httpx-async", "httpx2-blocking", "httpx2-async"],
    indirect=True,
)


def build_refusal(retry_after, body=b"", status=429, **headers):
    return status, {"Retry-After": str(retry_after)} | headers, body


class ScriptedServer:
    """An inner transport that streams a list of responses, and then repeats the last."""

    def __init__(self, library, clock, is_async):
        self.library, self.clock, self.is_async = library, clock, is_async
        self.request_times, self.request_bodies = [], []
        self.open_stream_count = 0

    def configure(self, *responses, **options):
        """Set the `(status, headers[, body])` responses, and create a client with `options`."""
        self.responses = list(responses)
        if self.is_async:
            self.client = self.library.AsyncClient(transport=AsyncPoliteTransport(self, **options))
        else:
            self.client = self.library.Client(transport=PoliteTransport(self, **options))
        return self

    def send_request(self, method="GET", url="http://api.test/", **options):
        result = self.client.request(method, url, **options)
        return self.clock.run_coroutine(result) if self.is_async else result

    def handle_request(self, request):
        return self._build_response(b"".join(request.stream))

    async def handle_async_request(self, request):
        return self._build_response(b"".join([chunk async for chunk in request.stream]))

    def _build_response(self, request_body):
        self.request_times.append(round(self.clock.now, 6))
        self.request_bodies.append(request_body)
        status, headers, *body = self.responses.pop(0) if self.responses[1:] else self.responses[0]
        body = b"".join(body)
        server = self

        class ChunkedStream(self.library.SyncByteStream, self.library.AsyncByteStream):
            def __iter__(self):
                for start in range(0, len(body), 10):
                    yield body[start : start + 10]

            async def __aiter__(self):
                for chunk in self:
                    yield chunk

            def close(self):
                server.open_stream_count -= 1

            async def aclose(self):
                self.close()

        self.open_stream_count += 1
        return self.library.Response(status, headers=headers, stream=ChunkedStream())


@pytest.fixture
def server(request, clock):
    library, runtime = getattr(request, "param", (httpx2, "async"))
    server = ScriptedServer(library, clock, runtime == "async")
    yield server
    assert server.open_stream_count == 0


@pytest.mark.parametrize("concurrency", [None, 1])
@on_all_transports
def test_429_is_retried_after_retry_after(server, concurrency):
    server.configure(build_refusal(7), build_refusal(3), OK, concurrency=concurrency)
    assert server.send_request("POST").status_code == 200
    assert server.request_times == [0, 7, 10]


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "soon"}])
def test_429_without_retry_after_backs_off_exponentially(server, headers):
    response = server.configure((429, headers, b"slow down")).send_request()
    assert (response.status_code, response.text) == (429, "slow down")
    assert server.request_times == [0, 1, 3, 7, 15, 31]


def test_429_without_retry_after_waits_for_reported_reset(server):
    server.configure(
        (429, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "40"}), OK
    ).send_request()
    assert server.request_times == [0, 40]


def test_retry_after_overrides_ratelimit_header(server):
    server.configure(build_refusal(2, RateLimit='"api";a=0;w=50'), OK).send_request()
    assert server.request_times == [0, 2]


@pytest.mark.parametrize(("delay", "max_jitter"), [(0, 0.1), (1, 0.2), (60, 1)])
def test_jitter_is_non_negative_and_bounded(delay, max_jitter):
    samples = [generate_jitter(delay) for _ in range(1000)]
    assert 0 <= min(samples) < max_jitter / 2 < max(samples) <= max_jitter


@pytest.mark.parametrize(
    ("method", "expected_times"),
    [("GET", [0, 4]), ("PUT", [0, 4]), ("DELETE", [0, 4]), ("POST", [0]), ("PATCH", [0])],
)
def test_503_with_retry_after_is_retried_if_idempotent(server, method, expected_times):
    server.configure(build_refusal(4, status=503), OK).send_request(method)
    assert server.request_times == expected_times


@pytest.mark.parametrize(
    "response", [(503, {}), build_refusal(4, status=500), build_refusal(4, status=202)]
)
def test_other_responses_are_returned_without_pause(server, response):
    expected_status, *_ = response
    server.configure(response)
    assert [server.send_request().status_code for _ in range(2)] == [expected_status] * 2
    assert server.request_times == [0, 0]


@pytest.mark.parametrize(
    ("max_wait", "retry_after", "expected_times"),
    [
        (60, 60, [0, 60]),
        (60, 61, [0]),
        (0, 1, [0]),
        (3600, 604800, [0]),
        (7200, 5000, [0, 5000]),
        (None, 604800, [0, 3600]),
    ],
)
def test_delay_over_max_wait_is_not_retried(server, max_wait, retry_after, expected_times):
    server.configure(build_refusal(retry_after), OK, max_wait=max_wait).send_request()
    assert (server.request_times, server.clock.now) == (expected_times, expected_times[-1])


def test_backoff_stops_at_max_wait(server):
    server.configure((429, {}), max_wait=3).send_request()
    assert server.request_times == [0, 1, 3]


@pytest.mark.parametrize(
    ("response", "content"),
    [
        (build_refusal(5, QUOTA_BODY, RateLimit='"day";a=0;w=5'), QUOTA_BODY),
        (build_refusal(5, gzip.compress(QUOTA_BODY), **{"Content-Encoding": "gzip"}), QUOTA_BODY),
        (build_refusal(900, b"later"), b"later"),
    ],
)
@on_all_transports
def test_permanent_refusal_is_returned_without_pause(server, response, content):
    server.configure(response, concurrency=1)
    assert [server.send_request().content for _ in range(3)] == [content] * 3
    assert server.request_times == [0, 0, 0]


@pytest.mark.parametrize(
    "body",
    [b"[]", b'{"error": "x"}', b'{"error": {"type": []}}', b"\xff", b"[" * 16_000, b"x" * 50_000],
    ids=lambda body: repr(body[:24]),
)
@on_all_transports
def test_unrecognized_refusal_body_is_retried_and_returned_intact(server, body):
    assert server.configure(build_refusal(1, body), retries=1).send_request().content == body
    assert server.request_times == [0, 1]


@on_all_transports
def test_undecodable_refusal_is_retried(server):
    server.configure(build_refusal(1, b"not gzip", **{"Content-Encoding": "gzip"}), OK)
    assert server.send_request().status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        lambda: {"content": b"payload"},
        lambda: {"json": ["payload"]},
        lambda: {"data": {"field": "payload"}},
        lambda: {"files": {"a": io.BytesIO(b"payload"), "b": b"bytes"}, "data": {"c": "d"}},
    ],
)
@on_all_transports
def test_retry_resends_identical_body(server, body):
    server.configure(build_refusal(1), OK).send_request("POST", **body())
    first, second = server.request_bodies
    assert b"payload" in first
    assert second == first


@on_all_transports
def test_non_replayable_body_is_sent_once(server):
    async def generate_chunks():
        yield b"payload"

    contents = (
        [generate_chunks()] if server.is_async else [io.BytesIO(b"payload"), iter([b"payload"])]
    )
    server.configure(build_refusal(1))
    for content in contents:
        assert server.send_request("PUT", content=content).status_code == 429
    assert server.request_bodies == [b"payload"] * len(contents)


@on_all_transports
def test_form_with_unseekable_file_is_sent_once(server):
    read_end, write_end = os.pipe()
    os.write(write_end, b"payload")
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        assert (
            server.configure(build_refusal(1)).send_request("POST", files={"a": pipe}).status_code
            == 429
        )
    assert len(server.request_bodies) == 1


@on_all_transports
def test_unretried_refusal_pauses_only_its_host(server):
    server.configure(build_refusal(9), OK, retries=0)
    for url in ["api.test/a", "other.test/", "api.test:8000/", "API.test:80/b"]:
        server.send_request(url=f"http://{url}")
    assert server.request_times == [0, 0, 0, 9]


@pytest.mark.parametrize(
    ("headers", "expected_times"),
    [
        ({"RateLimit": '"api";a=0;w=12'}, [0, 12]),
        ({"RateLimit": '"api";r=0;t=12'}, [0, 12]),
        ({"RateLimit": '"api";a=0;w=1', "RateLimit-Policy": '"api";q=10;w=1'}, [0, 1]),
        ({"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "12"}, [0, 12]),
        ({"RateLimit": '"api";a=1;w=12'}, [0, 0]),
        ({"RateLimit": '"api";a=0;w=61'}, [0, 0]),
        ({"RateLimit": '"api";a=none;w=12'}, [0, 0]),
    ],
)
def test_exhausted_capacity_delays_next_request(server, headers, expected_times):
    server.configure((200, headers), OK).send_request()
    server.send_request()
    assert server.request_times == expected_times


def test_delays_are_logged_without_credentials(server, caplog):
    caplog.set_level(logging.INFO, "ratelimit_asgi.client")
    server.configure(build_refusal(2), build_refusal(3), OK, retries=1)
    for _ in range(2):
        server.send_request(url="http://user-a:secret@api.test:8000/path?key=secret")
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("WARNING", "api.test:8000 answered 429 (Retry-After: '2'); retry 1 of 1 in 2.0 s"),
        (
            "INFO",
            "api.test:8000 is rate limited (latest Retry-After: '3'); delaying a request by 3.0 s",
        ),
    ]


def test_idle_hosts_are_evicted_before_paused_host(server, monkeypatch):
    monkeypatch.setattr(hosts, "MAX_IDLE_HOST_COUNT", 8)
    server.configure(build_refusal(30), OK, retries=0).send_request()
    for index in range(50):
        server.send_request(url=f"http://{index}.test/")
        assert len(server.client._transport._retry_handler._hosts._hosts) <= 8
    server.send_request()
    assert server.request_times[-2:] == [0, 30]
