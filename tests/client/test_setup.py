"""A transport's options, lifecycle and imports."""

import subprocess
import sys

import anyio
import httpx2
import pytest

from ratelimit_asgi.algorithms import Concurrency
from ratelimit_asgi.client import AsyncPoliteTransport, PoliteTransport
from ratelimit_asgi.errors import ConfigError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retries": -1}, "retries must be an integer .*, got -1"),
        ({"max_wait": "60"}, "number of seconds"),
        ({"max_wait": float("nan")}, "number of seconds"),
        ({"concurrency": 0}, "concurrency must be an integer .*, got 0"),
        ({"limit": "fast"}, "cannot parse the limit"),
        ({"limit": "0/second"}, "at least 1 request"),
        ({"limit": Concurrency(3)}, "concurrency=3"),
        ({"limiter": object()}, "requires a limit"),
        (
            {"limit": "5/second", "limiter": "redis://:secret@localhost"},
            "be a Limiter, .* got str$",
        ),
        ({"transport": "5/second"}, "other options by keyword"),
    ],
)
def test_invalid_option_raises_config_error(options, message):
    with pytest.raises(ConfigError, match=message):
        PoliteTransport(**options)


def test_async_transport_rejects_blocking_inner_transport():
    with httpx2.HTTPTransport() as inner, pytest.raises(ConfigError, match="AsyncHTTPTransport"):
        AsyncPoliteTransport(inner)


def test_inner_transport_is_entered_and_closed(library):
    events = []

    class RecordingTransport(library.MockTransport):
        def __enter__(self):
            events.append("enter")

        def close(self):
            events.append("close")

        async def __aenter__(self):
            events.append("aenter")

        async def aclose(self):
            events.append("aclose")

    async def main():
        async with library.AsyncClient(transport=AsyncPoliteTransport(RecordingTransport(None))):
            pass
        await library.AsyncClient(transport=AsyncPoliteTransport(RecordingTransport(None))).aclose()

    with library.Client(transport=PoliteTransport(RecordingTransport(None))):
        pass
    library.Client(transport=PoliteTransport(RecordingTransport(None))).close()
    anyio.run(main)
    assert events == ["enter", "close", "close", "aenter", "aclose", "aclose"]


def test_request_subclass_is_accepted(library):
    class SignedRequest(library.Request):
        pass

    transport = PoliteTransport(library.MockTransport(lambda request: library.Response(204)))
    assert transport.handle_request(SignedRequest("GET", "http://api.test/")).status_code == 204


@pytest.mark.parametrize("installed", [None, "httpx", "httpx2"])
def test_client_imports_only_installed_library(installed):
    script = f"""
import importlib, sys
sys.modules.update(dict.fromkeys({{"httpx", "httpx2"}} - {{{installed!r}}}))
from ratelimit_asgi.client import AsyncPoliteTransport, PoliteTransport, parse_retry_after
AsyncPoliteTransport()
print(parse_retry_after("30"))
if {installed!r}:
    library = importlib.import_module({installed!r})
    transport = PoliteTransport(library.MockTransport(lambda request: library.Response(204)))
    print(library.Client(transport=transport).get("http://api.test/").status_code)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == (["30.0", "204"] if installed else ["30.0"])
