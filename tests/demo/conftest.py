import asyncio

import pytest

from ratelimit_asgi import Limiter
from ratelimit_asgi.demo.app import create_app
from ratelimit_asgi.testing import ManualClock
from tests.demo.clocks import START_TIME, pause_page_clock
from tests.support.polling import wait_until
from tests.support.servers import run_uvicorn_thread


class DemoServer:
    """An ASGI app that delegates to the current test's app, so that tests share one server."""

    def __init__(self):
        self.url = None
        self.set_app(None)

    def set_app(self, app):
        self._app = app
        self._request_paths = []

    def wait_for_requests(self, prefix, count):
        """Wait until the limiter has decided `count` requests whose path starts with `prefix`."""
        wait_until(lambda: sum(path.startswith(prefix) for path in self._request_paths) >= count)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            # The callback runs when the app first suspends, which is after the limiter's decision.
            asyncio.get_running_loop().call_soon(self._request_paths.append, scope["path"])
            await self._app(scope, receive, send)


@pytest.fixture
def clock():
    return ManualClock(start=START_TIME)


@pytest.fixture
def app(clock):
    return create_app(Limiter("memory://", clock=clock))


@pytest.fixture(scope="module")
def demo_server():
    server = DemoServer()
    with run_uvicorn_thread(server) as server.url:
        yield server


@pytest.fixture
def url(demo_server, app, clock):
    """The URL of a new demo app."""
    demo_server.set_app(app)
    yield demo_server.url
    clock.advance(60)  # releases any queued request


@pytest.fixture
def paused_page(page, url):
    """The demo page, with a clock that only the test advances."""
    pause_page_clock(page)
    page.goto(url)
    return page


@pytest.fixture
def advance_clocks(paused_page, clock):
    """A function that advances the server's clock, and then the page's, by `seconds`."""

    def advance_by(seconds):
        clock.advance(seconds)
        paused_page.clock.run_for(round(seconds * 1000))

    return advance_by
