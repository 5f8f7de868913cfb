"""The limits with which tools read counters of an unknown algorithm."""

import pytest

from ratelimit_asgi import Concurrency, ConfigError, FixedWindow, Quota, TokenBucket
from ratelimit_asgi.algorithms import build_probe_limits, parse_probe_limits

RATE_KINDS = [
    "rolling",
    "sliding-log",
    "sliding-window",
    "fixed-window",
    "token-bucket",
    "leaky-bucket",
]


@pytest.mark.parametrize(
    ("text", "expected_kinds"),
    [
        ("5/minute", RATE_KINDS),
        ("5/day", [*RATE_KINDS, "quota"]),
        ("5/month", ["quota"]),
        ("5/minute, 9/month", [*RATE_KINDS, "quota"]),
    ],
)
def test_bare_rate_expands_to_algorithms_that_support_period(text, expected_kinds):
    assert [limit.kind for limit in parse_probe_limits(text)] == expected_kinds


@pytest.mark.parametrize("text", ["", "5/minuet", "5/year", "ban of 1 hour"])
def test_invalid_probe_text_raises(text):
    with pytest.raises(ConfigError, match=repr(text)):
        parse_probe_limits(text)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (FixedWindow("5/15m"), "?/15 minutes fixed-window"),
        (TokenBucket("5/hour", burst=2), "?/hour token-bucket"),
        (Quota("5/month"), "?/month quota"),
        (Concurrency(5), "? at once"),
    ],
)
def test_common_limit_has_exactly_one_probe(limit, expected):
    [probe] = [probe for probe in build_probe_limits() if probe.identity == limit.identity]
    assert probe.format_without_amount() == expected
