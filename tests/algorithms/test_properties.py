"""Properties of the algorithms, checked on seeded random histories."""

import random
from uuid import uuid4

import pytest

from ratelimit_asgi import Concurrency, SlidingLog
from ratelimit_asgi.algorithms import NEVER, REMAINING, SECOND, WAIT, RollingWindow
from ratelimit_asgi.stores import MemoryStore, RedisStore, SharedStore
from ratelimit_asgi.stores.steps import Policy, Step, StepMode, is_refused
from tests.algorithms.generators import (
    RATE_ALGORITHMS,
    create_limit_factory,
    draw_cost,
    draw_interval,
    draw_log_uniform,
)

START_TIME = 1_800_000_000 * SECOND
MAX_BUCKET_WAIT = 2**52
STEP_MODES = [StepMode.CHARGE] * 8 + [StepMode.PEEK, StepMode.SHADOW, StepMode.FORCE]


def draw_policy(rng, algorithm, name="rule", prefix="test"):
    return Policy(create_limit_factory(rng, algorithm)(), name, prefix)


def run_step(store, step, now):
    [outcome] = store.run((step,), ["k"], now)
    return outcome


def draw_adjustment(rng, charges):
    """Return a step that adjusts one of `charges`, and remove that charge if the step ends it."""
    step, outcome = charges.pop(rng.randrange(len(charges)))
    if not step.policy.limit.holds_slot:
        return step.build_adjustment("refund", outcome, draw_log_uniform(rng, step.cost))
    action = rng.choice(["refund", "renew", "keep"])
    if action == "keep":
        charges.append((step, outcome))
    return step.build_adjustment(action, outcome)


def draw_steps(rng, policy, other_policy, charges):
    """Return the steps of a check: an adjustment, a reset, or a hit on one or both policies."""
    selector = rng.random()
    if selector < 0.2 and charges:
        return (draw_adjustment(rng, charges),)
    if selector < 0.22:
        return (Step(policy, 0, StepMode.FORCE, "clear"),)
    mode = rng.choice(STEP_MODES)
    step = Step(policy, 1 if policy.limit.holds_slot else draw_cost(rng, policy.limit), mode)
    return (step, Step(other_policy)) if rng.random() < 0.2 else (step,)


@pytest.mark.parametrize("algorithm", [*RATE_ALGORITHMS, Concurrency])
async def test_all_stores_return_equal_outcomes(algorithm, redis_server, tmp_path):
    stores = [MemoryStore(), SharedStore(tmp_path, 10_000), RedisStore.from_url(redis_server.url)]
    run_memory, run_shared, run_redis = (store.create_runner(10) for store in stores)
    for seed in range(40):
        rng, prefix, now = random.Random(seed), uuid4().hex, START_TIME
        draw_limit = create_limit_factory(rng, algorithm)
        limit, charges = draw_limit(), []
        other_policy = draw_policy(rng, rng.choice(RATE_ALGORITHMS), "other", prefix)
        for _ in range(60):
            now += draw_interval(rng, limit)
            if rng.random() < 0.05:
                limit = draw_limit()
            steps = draw_steps(rng, Policy(limit, "rule", prefix), other_policy, charges)
            keys = ["k"] * len(steps)
            expected = run_memory(steps, keys, now)
            assert run_shared(steps, keys, now) == expected, (seed, limit)
            assert await run_redis(steps, keys, now) == expected, (seed, limit)
            (step, *_), (outcome, *_) = steps, expected
            is_adjustable = step.action in {"take", "renew"} and not is_refused(steps, expected)
            if is_adjustable and step.was_charged(outcome):
                charges.append((step, outcome))


@pytest.mark.parametrize("algorithm", RATE_ALGORITHMS)
def test_reported_wait_is_minimum_that_admits(algorithm):
    checked_count = 0
    for seed in range(300):
        rng, now, store = random.Random(seed), START_TIME, MemoryStore()
        policy = draw_policy(rng, algorithm)
        for _ in range(30):
            now += draw_interval(rng, policy.limit)
            step = Step(policy, draw_cost(rng, policy.limit))
            wait = run_step(store, step, now)[WAIT]
            assert (wait == NEVER) == (step.cost > policy.limit.capacity)
            if 0 < wait < MAX_BUCKET_WAIT and rng.random() < 0.3:
                now += wait
                assert run_step(store, step, now - 1)[WAIT] == 1, (seed, policy.limit)
                assert run_step(store, step, now)[WAIT] == 0, (seed, policy.limit)
                checked_count += 1
                if now > 2 * START_TIME:
                    break
    assert checked_count > 200


@pytest.mark.parametrize("algorithm", [RollingWindow, SlidingLog])
def test_log_admits_exactly_its_amount_in_any_period(algorithm):
    for seed in range(80):
        rng, now, store, admitted = random.Random(seed), START_TIME, MemoryStore(), []
        policy = draw_policy(rng, algorithm)
        limit = policy.limit
        is_exact = algorithm is SlidingLog or limit.amount <= 100
        # Above an amount of 100, a hit may be retained for an extra hundredth of the period.
        retention = limit.period + (0 if is_exact else limit.period // 100)
        for _ in range(300):
            now += draw_interval(rng, limit) // rng.choice([1, 20, 20])
            cost = rng.choice([1, draw_log_uniform(rng, limit.amount // 30 + 1)])
            if run_step(store, Step(policy, cost), now)[WAIT]:
                assert cost + sum_costs_after(admitted, now - retention) > limit.amount
            else:
                admitted.append((cost, now))
                assert sum_costs_after(admitted, now - limit.period) <= limit.amount


def sum_costs_after(hits, start_time):
    return sum(cost for cost, timestamp in hits if timestamp > start_time)


@pytest.mark.parametrize("algorithm", RATE_ALGORITHMS)
def test_immediate_refund_restores_wait_and_remaining(algorithm):
    for seed in range(100):
        rng, now, store = random.Random(seed), START_TIME, MemoryStore()
        policy = draw_policy(rng, algorithm)
        peek = Step(policy, mode=StepMode.PEEK)
        for _ in range(30):
            now += draw_interval(rng, policy.limit)
            step = Step(policy, draw_cost(rng, policy.limit))
            before = run_step(store, peek, now)
            outcome = run_step(store, step, now)
            if not outcome[WAIT] and rng.random() < 0.5:
                run_step(store, step.build_adjustment("refund", outcome), now)
                after = run_step(store, peek, now)
                assert after[WAIT] == before[WAIT], (seed, policy.limit)
                assert after[REMAINING] == before[REMAINING], (seed, policy.limit)
