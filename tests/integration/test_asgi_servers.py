"""Behaviour that needs a real ASGI server: delays, disconnects, handshakes and startup."""

import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection

import pytest
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from ratelimit_asgi import Decided, LeakyBucket, Limiter
from tests.support.integrations import BASIC_INTEGRATIONS, define_rule
from tests.support.markers import on_integrations
from tests.support.polling import wait_until
from tests.support.servers import find_free_port, run_uvicorn_thread

UPGRADE_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}

MISCONFIGURED_APP_SOURCE = """
from {module} import {framework}
from ratelimit_asgi import RateLimitMiddleware

app = {framework}()
app.add_middleware(RateLimitMiddleware, limit="5/minuet")
"""


class CompletionCounter:
    """An ASGI wrapper that counts the requests for which `app` has returned or raised."""

    def __init__(self, app):
        self.app = app
        self.completed_count = 0

    async def __call__(self, scope, receive, send):
        try:
            await self.app(scope, receive, send)
        finally:
            self.completed_count += scope["type"] != "lifespan"


@contextmanager
def serve_app(app, limiter):
    """Yield a function that sends a request, and returns its connection once it is decided."""
    events = []
    limiter.observe(lambda event: isinstance(event, Decided) and events.append(event))
    with run_uvicorn_thread(app) as url, ExitStack() as connections:

        def send_request(path="/", method="GET", body=None, headers=frozendict()):
            connection, event_count = HTTPConnection(url.removeprefix("http://")), len(events)
            connections.callback(connection.close)
            connection.request(method, path, body, headers)
            wait_until(lambda: len(events) > event_count)
            return connection

        yield send_request


async def echo_body(request):
    return PlainTextResponse(await request.body())


def get_error_messages(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


@on_integrations(*BASIC_INTEGRATIONS, paired_stores=("redis", "memory"))
def test_leaky_bucket_releases_requests_singly_in_order(integration, limiter, clock):
    rules = [define_rule(LeakyBucket("1/minute", queue=3))]
    app = integration.build_app_with_routes(limiter, {"POST /{index}": rules}, echo_body)
    paths = [f"/{index}" for index in range(5)]
    with serve_app(app, limiter) as send_request:
        *admitted, refused = [send_request(path, "POST", f"body {path}") for path in paths]
        assert refused.getresponse().status == 429
        for index, connection in enumerate(admitted):
            assert connection.getresponse().read() == b"body /%d" % index
            assert integration.served_paths == paths[: index + 1]
            clock.advance(60)


@on_integrations("middleware")
def test_leaky_bucket_delays_requests_on_system_clock(integration):
    arrival_times = []

    async def record_arrival(request):
        arrival_times.append(time.monotonic())
        return PlainTextResponse("ok")

    limiter, rules = Limiter("memory://"), [define_rule(LeakyBucket("5/second"))]
    app = integration.build_app_with_routes(limiter, {"/{index}": rules}, record_arrival)
    with serve_app(app, limiter) as send_request:
        start_time = time.monotonic()
        connections = [send_request(f"/{index}") for index in range(4)]
        assert [connection.getresponse().status for connection in connections] == [200] * 4
    assert integration.served_paths == ["/0", "/1", "/2", "/3"]
    for index, arrival_time in enumerate(arrival_times):
        assert arrival_time - start_time >= 0.2 * index - 0.001


@pytest.mark.parametrize("scenario", ["get", "post", "tcp reset", "outer middleware", "websocket"])
def test_client_that_disconnects_while_delayed_never_reaches_endpoint(
    integration, limiter, clock, caplog, scenario
):
    rules = [define_rule(LeakyBucket("1/minute", queue=3), name="shared")]
    routes = {"GET,POST /{name}": rules, "WEBSOCKET /{name}": rules}
    app, body = integration.build_app_with_routes(limiter, routes, echo_body), bytes(200_000)
    if scenario == "outer middleware":
        app.add_middleware(
            BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request)
        )
    counter = CompletionCounter(app)
    with serve_app(counter, limiter) as send_request:
        send_request("/first").getresponse().read()
        match scenario:
            case "get":
                aborted = send_request("/aborted")
            case "websocket":
                aborted = send_request("/aborted", headers=UPGRADE_HEADERS)
            case _:
                aborted = send_request("/aborted", "POST", body)
        delayed = send_request("/delayed", "POST", body)
        if scenario == "tcp reset":
            aborted.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        aborted.close()
        wait_until(lambda: counter.completed_count == 2, timeout=10)
        clock.advance(120)
        assert delayed.getresponse().read() == body
    assert integration.served_paths == ["/first", "/delayed"]
    assert get_error_messages(caplog) == []


def test_body_larger_than_receive_buffer_arrives_intact_after_delay(integration, limiter, clock):
    rules = [define_rule(LeakyBucket("1/minute"))]
    app = integration.build_app_with_routes(limiter, {"POST /": rules}, echo_body)
    body = bytes(range(256)) * 12_000
    with ThreadPoolExecutor(1) as pool, serve_app(app, limiter) as send_request:
        send_request("/", "POST").getresponse().read()
        delayed = send_request("/", "POST", body[:10], {"Content-Length": str(len(body))})
        upload = pool.submit(delayed.send, body[10:])
        time.sleep(0.2)  # The upload fills the receive buffer.
        clock.advance(60)
        upload.result()
        assert delayed.getresponse().read() == body


def test_handshake_over_limit_is_refused_with_429(integration, limiter, caplog):
    app = integration.build_app_with_routes(limiter, {"WEBSOCKET /": [define_rule("1/minute")]})
    with run_uvicorn_thread(app) as url:
        with connect(url.replace("http", "ws"), proxy=None) as websocket:
            assert websocket.recv() == "hello"
            if integration.name == "middleware":
                assert websocket.response.headers["x-ratelimit-remaining"] == "0"
        with pytest.raises(InvalidStatus) as refused:
            connect(url.replace("http", "ws"), proxy=None).__enter__()
    response = refused.value.response
    assert (response.status_code, response.headers["retry-after"]) == (429, "60")
    assert len(response.headers.get_all("content-length")) == 1
    assert b"rate_limit_exceeded" in response.body
    assert get_error_messages(caplog) == []


def test_delayed_handshake_is_accepted_after_delay(integration, limiter, clock):
    rules = [define_rule(LeakyBucket("1/minute"))]
    app = integration.build_app_with_routes(limiter, {"WEBSOCKET /": rules})
    with serve_app(app, limiter) as send_request:
        assert send_request(headers=UPGRADE_HEADERS).getresponse().status == 101
        delayed = send_request(headers=UPGRADE_HEADERS)
        assert integration.served_paths == ["/"]
        clock.advance(60)
        assert delayed.getresponse().status == 101


def test_connection_stays_open_after_refusing_head_and_unread_body(integration, limiter):
    def assert_refused_with_keep_alive():
        response = connection.getresponse()
        assert (response.status, response.will_close) == (429, False)
        response.read()

    with serve_app(integration.build_app(limiter, "0/minute"), limiter) as send_request:
        connection = send_request("/", "HEAD")
        assert_refused_with_keep_alive()
        for method, body in ("POST", bytes(300_000)), ("GET", None):
            connection.request(method, "/", body)
            assert_refused_with_keep_alive()


@pytest.mark.parametrize(
    ("module", "framework", "server_command"),
    [
        ("fastapi", "FastAPI", "uvicorn main:app --port {port}"),
        ("starlette.applications", "Starlette", "uvicorn main:app --port {port}"),
        ("starlette.applications", "Starlette", "hypercorn main:app -w 0 -b 127.0.0.1:{port}"),
    ],
)
def test_invalid_middleware_option_fails_server_startup(
    tmp_path, module, framework, server_command
):
    source = MISCONFIGURED_APP_SOURCE.format(module=module, framework=framework)
    (tmp_path / "main.py").write_text(source)
    command = [sys.executable, "-m", *server_command.format(port=find_free_port()).split()]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert process.returncode != 0
    assert "ConfigError" in process.stderr
    assert "'5/minuet'" in process.stderr
