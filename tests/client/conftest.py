import httpx
import httpx2
import pytest

from ratelimit_asgi.client import hosts, pacing, retry_handler, runtime
from tests.client.virtual_clock import VirtualClock


@pytest.fixture(params=[httpx, httpx2], ids=lambda library: library.__name__)
def library(request):
    """Each HTTP library, for tests that depend on its classes."""
    return request.param


@pytest.fixture
def clock(monkeypatch):
    """A `VirtualClock` that drives the client, in one thread or `run_coroutine`. Jitter is 0."""
    clock = VirtualClock()

    async def advance_clock(event, timeout):
        assert timeout is not None, "deadlock: the only thread waits without a timeout"
        clock.now += timeout

    for module in (hosts, pacing):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    monkeypatch.setattr(runtime.BlockingEvent, "wait", advance_clock)
    monkeypatch.setattr(retry_handler, "generate_jitter", lambda delay: 0.0)
    return clock
