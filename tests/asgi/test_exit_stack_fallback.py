"""The `yield` dependency that finishes a request if FastAPI's exit stack is unavailable."""

from inspect import isasyncgenfunction

import pytest
from fastapi import HTTPException

from ratelimit_asgi import Concurrency, Rule
from ratelimit_asgi.asgi import dependency
from tests.support.markers import on_integrations

pytestmark = on_integrations("dependency", "decorator", "dependency+middleware")


@pytest.fixture(autouse=True)
def disable_route_exit_stack(monkeypatch):
    monkeypatch.setattr(dependency, "has_route_exit_stack", lambda: False)
    # FastAPI still supplies its stack, so the package must use a key that FastAPI does not set.
    for module in "asgi.dependency", "_support.introspection":
        monkeypatch.setattr(f"ratelimit_asgi.{module}.ROUTE_EXIT_STACK_KEY", "renamed_stack")


def test_dependency_is_async_generator(limiter):
    assert isasyncgenfunction(limiter.depends("1/minute").dependency)


async def test_http_exception_gets_limit_headers(make_route):
    async def raise_not_found(request):
        raise HTTPException(404, headers={"x-custom": "1"})

    route = make_route(Rule("2/minute"), respond=raise_not_found)
    response = await route.send_request()
    assert (response.status, response.remaining, response.headers["x-custom"]) == (404, 1, "1")
    assert await route.get_statuses(2) == [404, 429]


async def test_slot_is_released_after_response(make_route):
    route = make_route(Rule(Concurrency(1)))
    blocked_exchange = await route.start_blocked_request("a")
    assert await route.get_statuses(1) == [429]
    route.unblock("a")
    await blocked_exchange
    assert await route.get_statuses(2) == [200, 200]


async def test_slot_is_released_after_endpoint_error(make_route):
    async def raise_if_requested(request):
        if "fail" in request.query_params:
            raise ZeroDivisionError

    route = make_route(Rule(Concurrency(1)), respond=raise_if_requested)
    with pytest.raises(ZeroDivisionError):
        await route.send_request(fail=1)
    assert await route.get_statuses(1) == [200]
