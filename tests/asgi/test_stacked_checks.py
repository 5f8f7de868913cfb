"""Requests that are checked by the middleware and then by a route."""

import pytest

from ratelimit_asgi import Charge, Concurrency, RateLimitMiddleware, Rule
from tests.support.markers import on_integrations, on_stores
from tests.support.routes import get_token_count

pytestmark = on_integrations("dependency", "decorator", "starlette")


@pytest.fixture
def make_stacked_route(make_route, limiter):
    def create_route(middleware_rule, route_rule, **options):
        route = make_route(route_rule, **options)
        route.app.add_middleware(RateLimitMiddleware, limiter=limiter, rules=[middleware_rule])
        return route

    return create_route


@on_stores("memory", "redis")
async def test_settle_adjusts_middleware_and_route_rules(make_stacked_route):
    parts = []

    async def settle_charge(request):
        parts[:] = Charge.of(request).decision.parts
        Charge.of(request).settle(7)

    route = make_stacked_route(
        Rule("100/hour", cost=get_token_count), Rule("50/minute", cost=20), respond=settle_charge
    )
    await route.send_request(tokens=40)
    await route.send_request(tokens=1)
    assert [part.remaining for part in parts] == [92, 23]


async def test_reset_clears_route_rules_but_not_middleware_rules(make_stacked_route):
    async def reset_counters(request):
        Charge.of(request).reset()

    route = make_stacked_route(Rule("3/minute"), Rule("1/minute"), respond=reset_counters)
    assert await route.get_statuses(4) == [200, 200, 200, 429]


@on_stores("memory", "redis")
async def test_route_refusal_releases_middleware_slot(make_stacked_route):
    route = make_stacked_route(Rule(Concurrency(1)), Rule("1/minute"))
    await route.send_request()
    error_types = [(await route.send_request()).error["type"] for _ in range(2)]
    assert error_types == ["rate_limit_exceeded"] * 2


async def test_middleware_count_if_receives_route_refusal_status(make_stacked_route, clock):
    route = make_stacked_route(
        Rule("2/hour", count_if=lambda status: status == 200), Rule("1/second")
    )
    assert await route.get_statuses(3) == [200, 429, 429]
    clock.advance(1)
    assert (await route.send_request()).status == 200


@on_stores("memory", "redis")
async def test_disconnect_in_route_queue_releases_middleware_slot(make_stacked_route):
    route = make_stacked_route(Rule(Concurrency(2)), Rule(Concurrency(1, queue=5)))
    await route.start_blocked_request("a")
    queued_exchange = await route.start_queued_request("b")
    queued_exchange.disconnect()
    await queued_exchange
    await route.start_queued_request("c")
