"""Rules that have the same name, and therefore the same counter, within one check."""

import pytest

from ratelimit_asgi import RateLimitMiddleware, Rule, TokenBucket
from tests.support.asgi import minimal_app, send_request
from tests.support.markers import on_all_stores

pytestmark = on_all_stores

in_both_orders = pytest.mark.parametrize("order", [1, -1], ids=["forward", "reversed"])


async def count_admitted(limiter, rules, clock=None):
    """Return how many of 30 requests `rules` admit. A `clock` advances 5 s after each request."""
    app = RateLimitMiddleware(minimal_app, limiter=limiter, rules=rules)
    statuses = []
    for _ in range(30):
        statuses.append((await send_request(app)).status)
        if clock:
            clock.advance(5)
    return statuses.count(200)


@in_both_orders
async def test_shadow_rule_does_not_consume_enforced_rule_capacity(limiter, clock, order):
    rules = [Rule("10/minute", name="api"), Rule("2/minute", name="api", shadow=True)]
    assert await count_admitted(limiter, rules[::order], clock) == 26


@in_both_orders
async def test_request_is_charged_highest_cost(limiter, order):
    rules = [Rule("20/minute", name="api"), Rule("20/minute", name="api", cost=10)]
    assert await count_admitted(limiter, rules[::order]) == 2


@in_both_orders
@pytest.mark.parametrize(("cost", "expected_count"), [(1, 5), (3, 3)])
async def test_refund_keeps_charge_of_other_rule(limiter, order, cost, expected_count):
    refunded_rule = Rule("5/minute", name="api", cost=cost, count_if=lambda status: status == 401)
    rules = [Rule("5/minute", name="api"), refunded_rule]
    assert await count_admitted(limiter, rules[::order]) == expected_count


async def test_token_bucket_refills_at_lowered_rate(limiter, clock):
    await limiter.hit(TokenBucket("60/minute"), key="a", cost=10, name="plan")
    waits = []
    for seconds in 0, 269, 1:
        clock.advance(seconds)
        waits.append((await limiter.hit(TokenBucket("2/minute"), "a", name="plan")).retry_after)
    assert waits == [270, 1, 0]
