"""Timelines from other limiters' tests and docs. Each names its source in `timelines.json`."""

import json
from pathlib import Path

import pytest

from ratelimit_asgi import FixedWindow, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket
from tests.support.markers import on_stores

TIMELINES = json.loads(Path(__file__).with_name("timelines.json").read_text())
ALGORITHMS = {
    "fixed_window": [FixedWindow],
    "sliding_window": [SlidingWindow],
    "sliding_log": [SlidingLog, str],
    "token_bucket": [TokenBucket],
    "leaky_bucket": [LeakyBucket],
}
CASES = [
    pytest.param(timeline, algorithm, id=f"{timeline['name']}-{algorithm.__name__}")
    for timeline in TIMELINES
    for algorithm in ALGORITHMS[timeline["algorithm"]]
]


@on_stores("memory", "fakeredis", "redis")
@pytest.mark.parametrize(("timeline", "algorithm"), CASES)
async def test_decisions_match_timeline(limiter, clock, timeline, algorithm):
    options = {name: timeline[name] for name in ("burst", "queue") if name in timeline}
    limit = algorithm(f"{timeline['amount']}/{timeline['period_ms']}ms", **options)
    now_ms = 0
    for step in timeline["steps"]:
        clock.advance((step["at_ms"] - now_ms) / 1000)
        now_ms = step["at_ms"]
        for _ in range(step.get("repeat", 1)):
            decision = await limiter.hit(limit, key="a", cost=step.get("cost", 1))
            assert decision.allowed == step["allowed"], step
        actual = {
            "remaining": decision.remaining,
            "retry_after_ms": decision.retry_after and decision.retry_after * 1000,
            "delay_ms": decision.delay * 1000,
        }
        expected = {name: step[name] for name in actual if name in step}
        assert {name: actual[name] for name in expected} == expected, step
