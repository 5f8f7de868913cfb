from itertools import product

import pytest
from fastapi import FastAPI

from ratelimit_asgi import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Limiter,
    Quota,
    RateLimitMiddleware,
    Rule,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
    keys,
)
from ratelimit_asgi.inspection.inventory import RouteInventory
from ratelimit_asgi.inspection.reachability import find_unreachable_limits
from ratelimit_asgi.testing import ManualClock
from tests.support.clock import START_TIME

ALGORITHMS = [SlidingLog, SlidingWindow, FixedWindow, TokenBucket]


def is_reported_unreachable(outer_rule, inner_rule, **outer_options):
    """Return whether `inner_rule` on `/a` is unreachable behind the middleware's `outer_rule`."""
    app, limiter = FastAPI(openapi_url=None), Limiter("memory://")
    outer_limiter = Limiter("memory://", **outer_options)
    app.add_middleware(RateLimitMiddleware, rules=[outer_rule], limiter=outer_limiter)
    app.get("/a", dependencies=[limiter.depends(inner_rule)])(lambda: None)
    app.get("/b", dependencies=[limiter.depends("100/minute", name="shared")])(lambda: None)
    inventory = RouteInventory(app)
    entry = inventory.entries[0]
    return any(find_unreachable_limits(inventory, entry, attached) for attached in entry.coverage)


@pytest.mark.parametrize(
    ("outer_limit", "inner_limit", "expected"),
    [
        ("60/minute", "100/minute", True),
        ("200/minute", "300/minute", True),
        ("60/minute", "60/minute", False),
        ("1/second", "100/minute", True),
        ("2/second", "100/minute", False),
        ("60/minute", "100/second", True),
        ("60/minute", "10/second", False),
        (FixedWindow("60/minute"), "100/minute", False),
        (TokenBucket("1/second", burst=10), "100/minute", True),
        ("60/minute", TokenBucket("2/second", burst=100), True),
        ("60/minute", TokenBucket("2/second", burst=10), False),
        ("60/minute", LeakyBucket("100/second"), False),
        (Quota("100/day"), Quota("150/day"), True),
        (Quota("100/day"), Quota("150/day", tz="Asia/Tokyo"), False),
        ("100/day", Quota("3050/month"), False),
        (Concurrency(2), Concurrency(5), True),
        (Concurrency(2), "100/minute", False),
        (lambda request: "60/minute", "100/minute", False),
        ("60/minute", lambda request: "100/minute", False),
    ],
)
def test_limit_is_unreachable_only_behind_provably_stricter_limit(
    outer_limit, inner_limit, expected
):
    assert is_reported_unreachable(Rule(outer_limit), Rule(inner_limit)) is expected


@pytest.mark.parametrize(
    ("outer_options", "inner_options", "expected"),
    [
        ({}, {"cost": 2}, False),
        ({"cost": 2}, {"cost": 2}, True),
        ({"cost": 0}, {}, False),
        ({}, {"cost": 0}, False),
        ({"cost": lambda request: 1}, {}, False),
        ({}, {"cost": lambda request: 1}, False),
        ({"key": keys.everyone}, {"key": keys.ip}, True),
        ({}, {"key": keys.everyone}, False),
        ({"key": keys.header("A")}, {"key": keys.header("a")}, True),
        ({"key": keys.ip}, {"key": keys.header("a")}, False),
        ({"when": bool}, {}, False),
        ({"count_if": bool}, {}, False),
        ({"shadow": True}, {}, False),
        ({}, {"shadow": True}, False),
        ({}, {"name": "shared"}, True),
        ({"path": "/a"}, {"name": "shared"}, False),
    ],
)
def test_limit_is_unreachable_only_if_middleware_counts_every_hit(
    outer_options, inner_options, expected
):
    rules = Rule("60/minute", **outer_options), Rule("100/minute", **inner_options)
    assert is_reported_unreachable(*rules) is expected


def test_allow_list_of_outer_limiter_keeps_limit_reachable():
    assert not is_reported_unreachable(Rule("60/minute"), Rule("100/minute"), allow="192.0.2.1")


async def measure_peak_usage(outer_limit, inner_limit, idle_seconds):
    """Start a window with one hit. After `idle_seconds`, send all that `outer_limit` admits."""
    clock = ManualClock(START_TIME)
    limiter = Limiter("memory://", clock=clock)
    # A log measures a window exactly, whereas a sliding counter may refuse below its amount.
    meter = inner_limit if isinstance(inner_limit, TokenBucket) else SlidingLog(inner_limit.rate)
    await limiter.hit(outer_limit, "a", name="outer")
    clock.advance(idle_seconds)
    min_remaining = inner_limit.capacity
    for _ in range(40):
        while (await limiter.hit(outer_limit, "a", name="outer")).allowed:
            decision = await limiter.hit(meter, "a", name="inner")
            min_remaining = min(min_remaining, decision.remaining)
        clock.advance(0.25)
    return inner_limit.capacity - min_remaining


async def test_greedy_client_cannot_exhaust_unreachable_limit():
    outer_limits = [
        algorithm(rate) for algorithm in [*ALGORITHMS, LeakyBucket] for rate in ("2/second", "3/2s")
    ]
    inner_limits = [
        algorithm(f"{amount}/{seconds}s")
        for algorithm, amount, seconds in product(ALGORITHMS, (3, 4, 5, 7, 9), (1, 3))
    ]
    pairs = [
        (outer, inner)
        for outer, inner in product(outer_limits, inner_limits)
        if inner.is_unreachable_behind(outer, outer_cost=1, cost=1)
    ]
    assert len(pairs) > 80
    for (outer, inner), idle_seconds in product(pairs, (0, 0.75, 1.75)):
        assert await measure_peak_usage(outer, inner, idle_seconds) < inner.capacity, (outer, inner)
