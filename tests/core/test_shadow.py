"""Shadow rules, which are counted and reported but not enforced."""

import asyncio

from ratelimit_asgi import Concurrency, Decided, LeakyBucket, Rule, keys
from tests.support.asgi import PEER
from tests.support.markers import on_integration_store_pairs

pytestmark = on_integration_store_pairs


async def test_shadow_rule_emits_events_without_refusal_or_headers(make_route, limiter):
    decisions = []
    limiter.observe(lambda event: isinstance(event, Decided) and decisions.append(event.decision))
    route = make_route(Rule("1/minute", shadow=True, ban="1 hour"))
    exchanges = [await route.send_request() for _ in range(2)]
    assert [exchange.status for exchange in exchanges] == [200, 200]
    assert not [name for exchange in exchanges for name in exchange.headers if "ratelimit" in name]
    assert [decision.allowed for decision in decisions] == [True, True]
    assert [decision.parts[0].allowed for decision in decisions] == [True, False]


async def test_headers_describe_only_enforced_rules(make_route):
    route = make_route(Rule("1/minute", shadow=True, name="trial"), Rule("3/minute"))
    exchanges = [await route.send_request() for _ in range(4)]
    assert [exchange.status for exchange in exchanges] == [200, 200, 200, 429]
    assert [exchange.remaining for exchange in exchanges] == [2, 1, 0, 0]
    assert "trial" not in exchanges[-1].headers["ratelimit-policy"]


async def test_shadow_queues_delay_no_request_and_release_their_positions(make_route, limiter):
    limit, key = Concurrency(1, queue=1), keys.ip.of(PEER)
    route = make_route(Rule([limit, LeakyBucket("1/hour", queue=5)], shadow=True, name="trial"))
    exchanges = [await route.start_blocked_request(name) for name in "abc"]
    assert not (await limiter.peek(limit, key=key, name="trial")).allowed
    route.unblock(*"abc")
    await asyncio.gather(*exchanges)
    assert (await limiter.peek(limit, key=key, name="trial")).remaining == 1
