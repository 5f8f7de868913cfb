"""Waits, windows, refills and costs, through direct calls, in Python and in Lua."""

from datetime import datetime

import pytest

from ratelimit_asgi import (
    ConfigError,
    FixedWindow,
    LeakyBucket,
    Quota,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
)
from ratelimit_asgi.testing import ManualClock
from tests.support.markers import on_stores

# The shared store runs the same Python as the memory store; test_properties.py compares them.
pytestmark = on_stores("memory", "redis")


def build_leaky_bucket(rate):
    """Return a leaky bucket whose capacity equals its amount, like the other algorithms'."""
    return LeakyBucket(rate, queue=max(LeakyBucket(rate).amount - 1, 0))


every_algorithm = pytest.mark.parametrize(
    "algorithm", [str, SlidingLog, SlidingWindow, FixedWindow, TokenBucket, build_leaky_bucket]
)


async def count_admitted(limiter, limit, hit_count, **options):
    return sum([(await limiter.hit(limit, key="a", **options)).allowed for _ in range(hit_count)])


async def test_sliding_window_weights_previous_window_by_time_left(limiter, clock):
    limit = SlidingWindow("100/minute")
    assert await count_admitted(limiter, limit, 50) == 50
    clock.advance(66)
    decisions = [await limiter.hit(limit, key="a") for _ in range(60)]
    assert sum(decision.allowed for decision in decisions) == 55
    assert decisions[9].remaining == 45


@every_algorithm
@pytest.mark.parametrize("start", [0, 0.1, 1023.9, 1_800_000_000])
async def test_new_key_has_full_capacity_at_any_start_time(make_limiter, algorithm, start):
    limiter = make_limiter(clock=ManualClock(start))
    first, second = [await limiter.hit(algorithm("1/10s"), key="a") for _ in range(2)]
    assert (first.allowed, first.remaining, second.allowed) == (True, 0, False)


async def test_refusals_preserve_fractional_tokens(limiter, clock):
    admitted_count = 0
    for _ in range(41):
        admitted_count += await count_admitted(limiter, TokenBucket("1/second", burst=1), 1)
        clock.advance(0.25)
    assert admitted_count == 11


async def test_bucket_with_fractional_refill_interval_does_not_drift(limiter, clock):
    limit = TokenBucket("7/3s", burst=2)
    admitted_count = await count_admitted(limiter, limit, 2)
    for _ in range(300):
        clock.advance(0.1)
        admitted_count += await count_admitted(limiter, limit, 1)
    assert admitted_count == 2 + 70


@every_algorithm
async def test_hits_with_equal_timestamps_are_all_counted(limiter, algorithm):
    assert await count_admitted(limiter, algorithm("5/minute"), 20) == 5


@every_algorithm
async def test_refused_cost_is_not_charged(limiter, algorithm):
    decisions = [
        await limiter.hit(algorithm("10/minute"), key="a", cost=cost) for cost in (5, 6, 5)
    ]
    assert [(decision.allowed, decision.remaining) for decision in decisions] == [
        (True, 5),
        (False, 5),
        (True, 0),
    ]


@every_algorithm
async def test_cost_above_capacity_is_refused_without_charge(limiter, algorithm):
    limit = algorithm("10/minute")
    for cost in 100, 10**400:
        decision = await limiter.hit(limit, key="a", cost=cost)
        assert (decision.allowed, decision.retry_after) == (False, None)
    decision = await limiter.hit(limit, key="a", cost=10)
    assert (decision.allowed, decision.remaining) == (True, 0)


@pytest.mark.parametrize("cost", [-1, 0.5, float("nan"), "1", True])
async def test_invalid_cost_raises_without_charge(memory_limiter, cost):
    with pytest.raises(ConfigError, match="the cost must be an integer"):
        await memory_limiter.hit("10/minute", key="a", cost=cost)
    assert (await memory_limiter.peek("10/minute", key="a")).remaining == 10


@every_algorithm
async def test_zero_amount_refuses_every_hit(limiter, clock, algorithm):
    for cost in 1, 0, 1:
        decision = await limiter.hit(algorithm("0/minute"), key="a", cost=cost)
        assert (decision.allowed, decision.retry_after) == (False, None)
        clock.advance(3600)


@every_algorithm
async def test_backward_clock_jump_adds_no_capacity(limiter, clock, algorithm):
    limit = algorithm("2/minute")
    assert await count_admitted(limiter, limit, 1) == 1
    clock.advance(-3600)
    assert await count_admitted(limiter, limit, 3) == 1
    clock.advance(3600)
    assert await count_admitted(limiter, limit, 1) == 0


@every_algorithm
async def test_peek_does_not_charge_and_reset_restores_capacity(limiter, algorithm):
    limit = algorithm("3/minute")
    await count_admitted(limiter, limit, 2)
    assert [(await limiter.peek(limit, key="a")).remaining for _ in range(2)] == [1, 1]
    await count_admitted(limiter, limit, 2)
    assert not (await limiter.peek(limit, key="a")).allowed
    await limiter.reset(limit, key="a")
    decision = await limiter.peek(limit, key="a")
    assert (decision.allowed, decision.remaining, decision.reset_after) == (True, 3, 0)
    assert await count_admitted(limiter, limit, 4) == 3


async def test_multiple_limits_charge_atomically_and_report_longest_wait(limiter, clock):
    limit = "1/second; 2/minute"
    assert await count_admitted(limiter, limit, 3) == 1
    clock.advance(1)
    assert await count_admitted(limiter, limit, 1) == 1
    clock.advance(0.5)
    decision = await limiter.hit(limit, key="a")
    assert (decision.retry_after, decision.limit, decision.name) == (58.5, 2, "2/minute")
    assert [part.retry_after for part in decision.parts] == [0.5, 58.5]


async def test_lowering_named_limit_keeps_counters(limiter, clock):
    for _ in range(5):
        assert await count_admitted(limiter, SlidingLog("5/minute"), 1, name="api") == 1
        clock.advance(10)
    clock.advance(-5)
    decision = await limiter.hit(SlidingLog("2/minute"), key="a", name="api")
    assert (decision.retry_after, decision.remaining) == (45, 0)


async def test_raising_bare_rate_above_100_keeps_exact_count(limiter, clock):
    for _ in range(50):
        await limiter.hit("50/minute", key="a", name="plan")
        clock.advance(0.1)
    assert await count_admitted(limiter, "200/minute", 200, name="plan") == 150


async def test_leaky_bucket_delays_hits_in_proportion_to_cost(limiter):
    limit = LeakyBucket("10/second", queue=5)
    decisions = [await limiter.hit(limit, key="a", cost=cost) for cost in (2, 3, 2, 1)]
    assert [(decision.allowed, decision.delay, decision.remaining) for decision in decisions] == [
        (True, 0, 4),
        (True, 0.2, 1),
        (False, 0, 1),
        (True, 0.5, 0),
    ]


@pytest.mark.parametrize(
    ("limit", "start", "hours"),
    [
        (Quota("2/day", tz="Europe/Amsterdam"), "2027-03-28T00:00+01:00", 23),
        (Quota("2/day", tz="europe/amsterdam "), "2027-10-31T00:00+02:00", 25),
        (Quota("2/day", tz="America/Santiago"), "2027-09-05T01:00-03:00", 23),  # DST skips 00:00.
        (Quota("2/day", tz="UTC-03:30"), "2027-01-05T00:00Z", 3.5),
        (Quota("2/day"), "2027-01-05T18:00Z", 6),
        (Quota("2/week"), "2027-01-06T00:00Z", 5 * 24),
        (Quota("2/month"), "2028-02-01T00:00Z", 29 * 24),
        (Quota("2/month"), "2027-02-01T00:00Z", 28 * 24),
        (Quota("2/month", tz="Asia/Kolkata"), "2027-12-31T18:00Z", 0.5),
    ],
)
async def test_quota_resets_at_calendar_boundary(make_limiter, limit, start, hours):
    clock = ManualClock(datetime.fromisoformat(start).timestamp())
    limiter = make_limiter(clock=clock)
    assert await count_admitted(limiter, limit, 2) == 2
    refused = await limiter.hit(limit, key="a")
    assert (refused.type, refused.retry_after) == ("quota_exceeded", hours * 3600)
    clock.advance(hours * 3600 - 0.000001)
    assert await count_admitted(limiter, limit, 1) == 0
    clock.advance(0.000001)
    assert await count_admitted(limiter, limit, 3) == 2


async def test_changing_amount_of_unnamed_quota_keeps_counter(limiter):
    assert await count_admitted(limiter, Quota("2/month"), 3) == 2
    assert await count_admitted(limiter, Quota("5/month"), 5) == 3
