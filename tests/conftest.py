"""Shared fixtures, and the hooks behind the `stores`, `integrations` and `server` markers."""

import gc
from functools import partial
from itertools import cycle
from uuid import uuid4

import pytest
from fakeredis import FakeAsyncRedis, FakeServer
from hypothesis import settings
from redis import Redis

from ratelimit_asgi import Limiter, Outage
from ratelimit_asgi.stores import MemoryStore, RedisStore, SharedStore
from ratelimit_asgi.testing import ManualClock
from tests.support import servers
from tests.support.browser import launch_chromium, open_page
from tests.support.clock import START_TIME
from tests.support.instances import AppInstance
from tests.support.integrations import BASIC_INTEGRATIONS, Integration
from tests.support.routes import LimitedRoute

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SERVER_FIXTURES = {"redis_server", "redis_process", "browser"}


def pytest_generate_tests(metafunc):
    """Parametrize `store` and `integration` from the closest marker of each."""
    find_marker = metafunc.definition.get_closest_marker
    if "integration" in metafunc.fixturenames:
        marker = find_marker("integrations")
        names = marker.args if marker else BASIC_INTEGRATIONS
        if marker and (paired_stores := marker.kwargs.get("paired_stores")):
            pairs = list(zip(names, cycle(paired_stores)))
            metafunc.parametrize(("integration", "store"), pairs, indirect=True)
            return
        metafunc.parametrize("integration", names, indirect=True)
    if "store" in metafunc.fixturenames and (marker := find_marker("stores")):
        metafunc.parametrize("store", marker.args, indirect=True)


def pytest_itemcollected(item):
    """Add the `server` marker to integration tests, server fixtures' users and Redis cases."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if (
        item.path.is_relative_to(servers.ROOT / "tests/integration")
        or SERVER_FIXTURES.intersection(item.fixturenames)
        or any(isinstance(value, str) and value == "redis" for value in parameters)
    ):
        item.add_marker(pytest.mark.server)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Make a test without the `server` marker fail if it starts a server."""
    servers.servers_allowed = item.get_closest_marker("server") is not None


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def redis_server():
    """A Redis server that all tests share. Use a unique key prefix, and leave it running."""
    with servers.RedisServer() as server:
        yield server


@pytest.fixture
def redis_process():
    """A Redis server for one test, which may kill, suspend or reconfigure it."""
    with servers.RedisServer() as server:
        yield server


@pytest.fixture
def redis_admin(redis_process):
    """A synchronous client of `redis_process`."""
    with Redis(port=redis_process.port, decode_responses=True) as client:
        yield client


@pytest.fixture
def store(request):
    """A memory store, or each store that the test's marker names."""
    match getattr(request, "param", "memory"):
        case "memory":
            return MemoryStore()
        case "shared":
            return SharedStore(request.getfixturevalue("tmp_path") / "counts", max_keys=10_000)
        case "fakeredis":
            return RedisStore(FakeAsyncRedis(server=FakeServer()))
        case "redis":
            return RedisStore.from_url(request.getfixturevalue("redis_server").url)
        case name:
            raise ValueError(f"store must be memory, shared, fakeredis or redis, got {name!r}")


@pytest.fixture
def clock():
    return ManualClock(START_TIME)


@pytest.fixture
def make_limiter(store, clock):
    """A factory of limiters that share one store, prefix and clock. An outage fails the test."""
    outages = []
    prefix = uuid4().hex

    def create_limiter(**options):
        limiter = Limiter(store, **{"prefix": prefix, "clock": clock, "timeout": 10} | options)
        limiter.observe(lambda event: isinstance(event, Outage) and outages.append(event))
        return limiter

    yield create_limiter
    assert outages == []


@pytest.fixture
def limiter(make_limiter):
    return make_limiter()


@pytest.fixture
def memory_limiter(clock):
    """A limiter on `memory://` with the default prefix, independent of `store`."""
    return Limiter("memory://", clock=clock)


@pytest.fixture
def integration(request):
    """Each basic `Integration`, or each one that the test's marker names."""
    return Integration(request.param)


@pytest.fixture
async def make_custom_route():
    """A `LimitedRoute` factory. Requests that outlive the test are cancelled."""
    routes = []

    def create_route(*arguments, **options):
        routes.append(route := LimitedRoute(*arguments, **options))
        return route

    yield create_route
    for route in routes:
        await route.cancel_requests()


@pytest.fixture
def make_route(make_custom_route, limiter, integration):
    """A `LimitedRoute` factory that takes rules, and uses `limiter` and `integration`."""
    return partial(make_custom_route, limiter, integration)


@pytest.fixture
def make_instance():
    """A factory of `AppInstance` objects that share a prefix unique to the test."""
    yield partial(AppInstance, prefix=uuid4().hex)
    # An uncollected limiter in an outage would keep probing and logging during later tests.
    gc.collect()


# Playwright keeps an event loop running in this thread. With a wider scope, async tests in
# other modules could not start their own.
@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def page(browser):
    """A browser page that fails the test on an uncaught exception or a console error."""
    with open_page(browser) as new_page:
        yield new_page
