"""The text form of limits: parsing, formatting, and restoring a user's algorithm."""

import math
import random
from datetime import UTC, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

import pytest

from ratelimit_asgi import (
    Concurrency,
    ConfigError,
    FixedWindow,
    LeakyBucket,
    Quota,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
)
from ratelimit_asgi.algorithms import (
    Ban,
    RollingWindow,
    format_limit,
    is_restorable,
    parse_limit,
    parse_limits,
    parse_probe_limits,
    restore_limit,
)
from ratelimit_asgi.algorithms.rates import MAX_AMOUNT, MAX_PERIOD, MILLISECOND
from tests.algorithms.generators import RATE_ALGORITHMS, create_limit_factory, draw_log_uniform


class CustomWindow(FixedWindow):
    kind = "custom-window"


class CustomRolling(RollingWindow):
    kind = "custom-rolling"


class BuiltinSpelling(FixedWindow):
    kind = "token_bucket"


class OptionalArgument(FixedWindow):
    kind = "optional-argument"

    def __init__(self, rate, penalty=1):
        super().__init__(rate)
        self.penalty = penalty


class RequiredArgument(FixedWindow):
    kind = "required-argument"

    def __init__(self, rate, penalty):
        super().__init__(rate)
        self.penalty = penalty


class CustomBucket(TokenBucket):
    kind = "custom-bucket"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("100/minute", RollingWindow("100/minute")),
        ("100/minute fixed-window", FixedWindow("100/minute")),
        ("100 per minute Sliding Window", SlidingWindow("100/minute")),
        ("100 rpm sliding_log", SlidingLog("100/minute")),
        ("10/second token-bucket", TokenBucket("10/second")),
        ("10/second burst 30", TokenBucket("10/second", burst=30)),
        (" 10 / s\tTokenBucket  BURST=1,000 ", TokenBucket("10/second", burst=1000)),
        ("10/second leaky bucket", LeakyBucket("10/second")),
        ("10/second queue20", LeakyBucket("10/second", queue=20)),
        ("1000/month quota", Quota("1000/month")),
        ("1000 in 1 day quota in europe / amsterdam", Quota("1000/day", "Europe/Amsterdam")),
        ("5/week quota in America/New York", Quota("5/week", "America/New_York")),
        ("5/day quota in UTC +2", Quota("5/day", timezone(timedelta(hours=2)))),
        ("5 concurrent", Concurrency(5)),
        ("5 requests At Once queue 10", Concurrency(5, queue=10)),
        ("5concurrent lease 1m max_wait 500ms", Concurrency(5, max_wait=0.5, lease="1 minute")),
        ("5 concurrent max wait 0 seconds", Concurrency(5, max_wait=0)),
    ],
)
def test_text_parses_to_algorithm_with_options(text, expected):
    assert parse_limits(text) == (expected,)


@pytest.mark.parametrize("separator", [";", ", ", " and ", "|", "\n"])
def test_separator_after_option_value_starts_next_limit(separator):
    limits = TokenBucket("1/s", 30), Concurrency(100, 2), Quota("1000/day", "Europe/Andorra")
    assert parse_limits(separator.join(map(format_limit, limits))) == limits


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10/second burst", "burst must be an integer .*, got ''"),
        ("10/second burst 0", "burst must be an integer from 1"),
        ("10/second burst 30,100/minute", "burst must be an integer .*, got '30,100/minute'"),
        ("10/second burst 3 burst 4", "'burst' occurs twice"),
        ("10/second burst 3 queue 4", "invalid options"),
        ("10/second fixed-window burst 3", "invalid options"),
        ("10/second fixed-window 3", "invalid options"),
        ("10/second lease 1s", "invalid options"),
        ("burst 30", "cannot parse the limit"),
        ("5/second concurrent", "the amount must be an integer"),
        ("5 concurrent max-wait -1", "cannot parse the duration '-1'"),
        ("5/hour quota", "day, week or month"),
        ("5/day in Europe/Amsterdam", "cannot parse the limit"),
        ("5/day quota in Mars/Olympus", "unknown time zone"),
        ("5/day quota in UTC+24:00", "unknown time zone"),
        ("1/s burst 2; 5/s burst 9", "two buckets"),
        ("5/minute; ban of 15 minutes", "use the option ban="),
    ],
)
def test_invalid_text_raises_with_text_and_reason(text, message):
    with pytest.raises(ConfigError, match=message) as raised:
        parse_limits(text)
    assert repr(text) in str(raised.value)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (RollingWindow("100/60s"), "100/minute"),
        (TokenBucket("10/s"), "10/second token-bucket burst 10"),
        (Concurrency(5), "5 at once"),
        (Concurrency(5, 2, 2.5, lease="1s"), "5 at once queue 2 max-wait 2.5 lease 1 second"),
        (Quota("5/day", timezone(timedelta(hours=1), "CET")), "5/day quota in UTC+01:00"),
        (Ban("60m"), "ban of 1 hour"),
        (CustomRolling("5/h"), "5/hour custom-rolling"),
    ],
)
def test_format_limit_returns_canonical_text(limit, expected):
    assert format_limit(limit) == expected


def draw_limits(rng):
    """Return one limit of each built-in algorithm, with random values for all options."""
    duration = f"{max(draw_log_uniform(rng, MAX_PERIOD // MILLISECOND), 100)}ms"
    amount, queue = (draw_log_uniform(rng, MAX_AMOUNT + 1) - 1 for _ in range(2))
    max_wait = rng.choice([0, 30, math.inf, 10**30, rng.random() * 10 ** rng.randint(-9, 20)])
    offset_unit = rng.choice([timedelta(minutes=15), timedelta(seconds=1), timedelta.resolution])
    return [
        *(create_limit_factory(rng, algorithm)() for algorithm in RATE_ALGORITHMS),
        Ban(duration),
        Concurrency(amount, queue, max_wait, lease=duration),
        Quota(f"{amount}/week", timezone(offset_unit * rng.randint(-95, 95))),
    ]


def test_random_limits_round_trip_in_any_case_and_spacing():
    rng = random.Random(0)
    for _ in range(300):
        for limit in draw_limits(rng):
            text = format_limit(limit)
            assert restore_limit(text) == limit
            assert parse_limit(text.upper().replace(" ", rng.choice(["  ", "\t"]))) == limit
            assert str(parse_limit(str(limit))) == str(limit)


def test_quota_round_trips_in_every_zone():
    for zone in [UTC, *map(ZoneInfo, available_timezones())]:
        quota = Quota("5/day", zone)
        assert parse_limits(format_limit(quota)) == (quota,)


@pytest.mark.parametrize(
    "algorithm", [CustomWindow, CustomRolling, CustomBucket, BuiltinSpelling, OptionalArgument]
)
def test_restore_limit_rebuilds_user_algorithm_from_rate(algorithm):
    limit = algorithm("5/90s")
    assert restore_limit(format_limit(limit)) == limit
    assert is_restorable(limit)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "5/hour unknown-kind",
        "5/hour required-argument",
        "5/hour custom-bucket burst 9",
        "five custom-window",
    ],
)
def test_restore_limit_returns_none_if_no_constructor_matches(text):
    assert restore_limit(text) is None


def test_limit_with_state_outside_its_text_is_not_restorable():
    assert not is_restorable(OptionalArgument("5/hour", penalty=2))
    assert not is_restorable(RequiredArgument("5/hour", penalty=2))
    assert not is_restorable(Quota("5/day", tzinfo()))


async def test_text_and_object_share_counter(limiter):
    await limiter.hit("10/second burst 30", key="a", cost=20)
    assert (await limiter.hit(TokenBucket("10/second", burst=30), key="a")).remaining == 9


def test_probe_text_with_algorithm_means_only_that_algorithm():
    assert parse_probe_limits("10/second burst 30; 5/hour custom-window") == [
        TokenBucket("10/second", burst=30),
        CustomWindow("5/hour"),
    ]
