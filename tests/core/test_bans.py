"""The `ban` option of a rule, and `Limiter.unban`."""

from ratelimit_asgi import Rule, keys
from tests.support.asgi import PEER
from tests.support.markers import on_integration_store_pairs, on_integrations, on_real_stores

pytestmark = [on_real_stores, on_integrations("middleware")]


@on_integration_store_pairs
async def test_ban_starts_at_first_refusal_and_is_not_extended(make_route, clock):
    route = make_route(Rule("1/minute", ban="15 minutes"))
    await route.send_request()
    clock.advance(10)
    refused = await route.send_request()
    assert (refused.error["type"], refused.headers["retry-after"]) == ("banned", "900")
    clock.advance(899)
    refused = await route.send_request()
    assert (refused.error["type"], refused.headers["retry-after"]) == ("banned", "1")
    assert refused.remaining == 0
    assert (await route.send_request(peer="192.0.2.2")).status == 200
    clock.advance(1)
    assert await route.get_statuses(2) == [200, 429]


async def test_ban_shorter_than_limit_wait_reports_limit_wait(make_route):
    route = make_route(Rule("1/hour", ban="1 minute"))
    await route.send_request()
    assert (await route.send_request()).headers["retry-after"] == "3600"


async def test_refusal_by_another_rule_starts_no_ban(make_route, clock):
    route = make_route(Rule("5/minute", ban="1 hour"), Rule("1/second"))
    await route.send_request()
    assert (await route.send_request()).error["type"] == "rate_limit_exceeded"
    clock.advance(1)
    assert (await route.send_request()).status == 200


async def test_banned_request_charges_no_other_limit(make_route, limiter, clock):
    route = make_route(Rule("1/second", ban="1 hour"), Rule("9/day", key=keys.everyone, name="all"))
    await route.get_statuses(2)
    clock.advance(5)
    assert await route.get_statuses(2) == [429, 429]
    assert (await limiter.peek("9/day", key=keys.everyone, name="all")).remaining == 8


@on_integration_store_pairs
async def test_unban_removes_ban_immediately(make_route, limiter, clock):
    route = make_route(Rule("1/minute", ban="1 hour", name="login"))
    await route.get_statuses(2)
    clock.advance(60)
    assert (await route.send_request()).status == 429
    await limiter.unban(key=keys.ip.of(PEER), name="login")
    assert (await route.send_request()).status == 200


async def test_changing_dynamic_limit_keeps_ban(make_route):
    limit = "1/minute"
    route = make_route(Rule(lambda connection: limit, ban="1 hour"))
    await route.get_statuses(2)
    limit = "100/hour"
    assert (await route.send_request()).error["type"] == "banned"
