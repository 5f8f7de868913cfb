"""Checks that share one Redis script call are independent."""

import asyncio
from uuid import uuid4

import pytest

from ratelimit_asgi import FixedWindow, SlidingLog, TokenBucket
from ratelimit_asgi.algorithms import REMAINING, SECOND
from ratelimit_asgi.errors import CheckExecutionError
from ratelimit_asgi.stores import MemoryStore
from ratelimit_asgi.stores.steps import Policy, Step, StepMode
from tests.support.clock import START_TIME

pytestmark = pytest.mark.stores("fakeredis", "redis")

NOW = START_TIME * SECOND


class FailingWindow(FixedWindow):
    lua = "return { take = function() error('injected failure') end }"


def create_step(limit, **options):
    return Step(Policy(limit, uuid4().hex, "test"), **options)


async def test_batch_of_mixed_checks_matches_memory_store(store):
    steps = (
        create_step(FixedWindow("20/minute"), cost=2),
        create_step(TokenBucket("3/minute"), mode=StepMode.SHADOW),
        create_step(SlidingLog("5/minute")),
    )
    # More than two full batches, of checks with 1 to 3 steps whose states differ in length.
    checks = [(steps[: index % 3 + 1], [f"key-{index % 4}"] * 3) for index in range(70)]
    run, reference_store = store.create_runner(10), MemoryStore()
    actual = await asyncio.gather(*[run(*check, NOW) for check in checks])
    assert actual == [reference_store.run(*check, NOW) for check in checks]


async def test_script_error_fails_only_its_check_and_charges_nothing(store):
    valid, failing = create_step(FixedWindow("9/minute")), create_step(FailingWindow("9/minute"))
    checks = [(valid,), (valid,), (failing, valid), (valid, failing), (valid,)]
    run = store.create_runner(10)
    first, second, *errors, last = await asyncio.gather(
        *[run(steps, ["a"] * len(steps), NOW) for steps in checks], return_exceptions=True
    )
    assert [outcome[REMAINING] for [outcome] in (first, second, last)] == [8, 7, 6]
    assert [type(error) for error in errors] == [CheckExecutionError] * 2
    assert all("injected failure" in str(error) for error in errors)


async def test_cancelled_check_does_not_shift_other_outcomes(store):
    steps, run = (create_step(FixedWindow("9/minute")),), store.create_runner(10)
    first, cancelled, last = [run(steps, ["a"], NOW) for _ in range(3)]
    cancelled.cancel()
    assert [outcome[REMAINING] for [outcome] in await asyncio.gather(first, last)] == [8, 6]
