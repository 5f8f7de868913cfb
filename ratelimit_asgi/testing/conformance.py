"""Verifies a store, or an algorithm's Lua implementation, against the memory store."""

import asyncio
import time
from inspect import isawaitable
from random import Random
from uuid import uuid4

from ratelimit_asgi.algorithms import (
    RECEIPT,
    REMAINING,
    SECOND,
    Algorithm,
    Concurrency,
    EntryReader,
    FixedWindow,
    LeakyBucket,
    Limit,
    Outcome,
    Quota,
    Result,
    SlidingLog,
    SlidingWindow,
    State,
    TokenBucket,
    parse_limits,
)
from ratelimit_asgi.stores import MemoryStore, Store
from ratelimit_asgi.stores.steps import Policy, Step, StepMode, is_refused

_BUILTIN_LIMITS: list[str | Algorithm] = [
    "500/minute",
    SlidingLog("12/minute"),
    SlidingWindow("5/minute"),
    FixedWindow("5/minute"),
    TokenBucket("7/minute", burst=4),
    LeakyBucket("7/minute", queue=3),
    Quota("9/day"),
    Concurrency(2, queue=2),
]
# These detect a database that ignores case, or truncates long keys.
_KEYS = "key:a", "key:A", f"key:{'x' * 200}1", f"key:{'x' * 200}2"
_WEIGHTED_MODES = [StepMode.CHARGE] * 6 + [StepMode.PEEK, StepMode.SHADOW]
_CHECK_COUNT = 200
_THREAD_COUNT = 4
_TASKS_PER_THREAD = 25
_TIMEOUT_SECONDS = 30


async def check_store(store: Store, limits: Limit | None = None) -> None:
    """Raise `AssertionError`, with the first difference, unless `store` behaves correctly.

    `limits` are the limits to test, or `None` for every built-in algorithm. On a `RedisStore`,
    pass your own algorithm to verify its Lua implementation. The store need not be empty. A few
    keys that start with "conformance" remain in it.
    """
    for limit in parse_limits(_BUILTIN_LIMITS if limits is None else limits):
        await _verify_outcomes(store, limit)
    await _verify_clock(store)
    await _verify_atomicity(store)
    await _verify_snapshots(store)


async def _verify_outcomes(store: Store, limit: Algorithm) -> None:
    """Run one random sequence of charges, refunds and resets on `store` and on a memory store."""
    random, reference_store = Random(0), MemoryStore()
    policies = _create_policy(limit), _create_policy(limit)
    costs = [1] if limit.holds_slot else [1, 1, 1, 2, limit.capacity // 4 + 1]
    # Start in the future, because a store may delete expired records by the real time.
    now = (int(time.time()) // 86_400 + 2) * 86_400 * SECOND
    refunds: list[tuple[Step, str]] = []
    for check_index in range(_CHECK_COUNT):
        [elapsed] = random.choices([0, 1, limit.period // 37, limit.period // 3], [5, 1, 8, 1])
        now += elapsed
        [key] = random.choices(_KEYS, [9, 1, 1, 1])
        [action] = random.choices(["take", "refund", "clear"], [30, 4, 1])
        if action == "refund" and refunds:
            step, key = refunds.pop(random.randrange(len(refunds)))
            steps: tuple[Step, ...] = (step,)
        elif action == "clear":
            steps = (Step(policies[0], 0, StepMode.FORCE, "clear"),)
        else:
            steps = tuple(
                Step(policy, random.choice(costs), random.choice(_WEIGHTED_MODES))
                for policy in policies[: random.randint(1, 2)]
            )
        keys = [key] * len(steps)
        expected = await _run_check(reference_store, steps, keys, now)
        actual = await _run_check(store, steps, keys, now)
        _require_condition(
            actual == expected,
            f"{store} returned {actual}, but the memory store returned {expected}, in check "
            f"{check_index} on {limit}: {[(step.action, step.cost) for step in steps]} "
            f"for key {key[:20]!r} at now={now}",
        )
        if not is_refused(steps, expected):
            refunds += [
                (step.build_adjustment("refund", outcome), key)
                for step, outcome in zip(steps, expected, strict=True)
                if step.action == "take" and step.was_charged(outcome)
            ]


async def _verify_clock(store: Store) -> None:
    steps = (Step(_create_policy(FixedWindow("1/minute"))),)
    [outcome] = await _run_check(store, steps, ["key:a"], None)
    _require_condition(
        abs(outcome[RECEIPT] / SECOND - time.time()) < 3600,
        f"{store} used the time {outcome[RECEIPT]}; if `now` is None, use Unix microseconds",
    )


async def _verify_atomicity(store: Store) -> None:
    check_count = _THREAD_COUNT * _TASKS_PER_THREAD
    steps = (Step(_create_policy(_SlowFixedWindow(f"{check_count}/hour"))),)

    async def send_burst() -> list[list[Outcome]]:
        return await asyncio.gather(
            *[_run_check(store, steps, ["key:a"], None) for _ in range(_TASKS_PER_THREAD)]
        )

    bursts = await asyncio.gather(
        *[asyncio.to_thread(asyncio.run, send_burst()) for _ in range(_THREAD_COUNT)]
    )
    remaining_values = {outcome[REMAINING] for burst in bursts for [outcome] in burst}
    _require_condition(
        len(remaining_values) == check_count,
        f"{store} counted {len(remaining_values)} of {check_count} concurrent checks; "
        "each must be atomic",
    )


class _SlowFixedWindow(FixedWindow):
    """Releases the GIL between a store's read and its write, to expose a missing lock."""

    def take(self, state: State | None, now: int, cost: int, entry: EntryReader) -> Result:
        time.sleep(0.0001)
        return super().take(state, now, cost, entry)


async def _verify_snapshots(store: Store) -> None:
    namespace = f"conformance:{uuid4().hex}"
    for worker_id, snapshot in [("a", "old"), ("b", "café"), ("a", "new")]:
        await store.post(namespace, worker_id, snapshot, 60)
    actual = sorted(await store.read(namespace)), await store.read(namespace[:-1])
    expected: tuple[list[str], list[str]] = ["café", "new"], []
    _require_condition(
        actual == expected,
        f"{store} read {actual} from two namespaces, expected {expected}; `read` must return "
        "each worker's latest snapshot in that namespace only",
    )


def _create_policy(limit: Algorithm) -> Policy:
    return Policy(limit, uuid4().hex, "conformance")


async def _run_check(
    store: Store, steps: tuple[Step, ...], keys: list[str], now: int | None
) -> list[Outcome]:
    reply = store.create_runner(_TIMEOUT_SECONDS)(steps, keys, now)
    outcomes = await reply if isawaitable(reply) else reply
    _require_condition(
        type(outcomes) is list, f"{store} returned {outcomes!r}; `run` must return a list"
    )
    return outcomes


def _require_condition(condition: bool, message: str) -> None:
    if not condition:  # `python -O` would remove an `assert` statement.
        raise AssertionError(message)
