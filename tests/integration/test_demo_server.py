"""`serve`, as the command line calls it."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import pytest

from ratelimit_asgi import ConfigError
from ratelimit_asgi.demo import serve
from tests.support.servers import RedisServer, find_free_port, run_server


@contextmanager
def run_demo(directory, **options):
    """Run the demo in `directory`, outside the checkout. Yield its URL and first output line."""
    port = find_free_port()
    code = f"from ratelimit_asgi.demo import serve; serve(port={port}, **{options!r})"
    command = [sys.executable, "-c", code]
    with run_server(command, port, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        yield f"http://127.0.0.1:{port}", process.stdout.readline()


def count_admitted(url, count, headers=None):
    """Send `count` requests, each on a new connection to any worker. Return the number admitted."""
    limits = httpx2.Limits(max_keepalive_connections=0)
    with httpx2.Client(limits=limits, timeout=30) as client:
        responses = [client.get(url, headers=headers) for _ in range(count)]
    assert {response.status_code for response in responses} <= {200, 429}
    return sum(response.status_code == 200 for response in responses)


def test_serve_prints_url_and_refuses_sixth_ping(tmp_path):
    with run_demo(tmp_path) as (url, first_line):
        assert f"{url}/" in first_line
        assert count_admitted(f"{url}/api/ping", 6) == 5
        assert count_admitted(f"{url}/api/ping", 1, {"X-Forwarded-For": "192.0.2.1"}) == 0
        assert "<title>ratelimit-asgi demo</title>" in httpx2.get(url).text


def test_workers_share_counters_without_redis(tmp_path):
    with run_demo(tmp_path, workers=2) as (url, _):
        assert count_admitted(f"{url}/api/ask/daily", 30) == 3


def test_two_servers_share_counters_on_redis(tmp_path):
    with (
        RedisServer() as server,
        run_demo(tmp_path, store=server.url) as (first, _),
        run_demo(tmp_path, store=server.url) as (second, _),
    ):
        assert count_admitted(f"{first}/api/ask/daily", 2) == 2
        assert count_admitted(f"{second}/api/ask/daily", 2) == 1


def test_port_in_use_raises_before_guide_is_printed(capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(ConfigError, match=f"port {port}.*--port"):
            serve(port=port)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers=0"),
        ({"port": 70_000}, "port 70000"),
        ({"store": "reddis://:hunter2@127.0.0.1"}, "reddis"),
    ],
)
def test_invalid_option_raises_config_error(options, message):
    with pytest.raises(ConfigError, match=message) as raised:
        serve(**options)
    assert "hunter2" not in str(raised.value)


def test_missing_extra_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    with pytest.raises(ConfigError, match=r"pip install .*\[demo\]"):
        serve()
