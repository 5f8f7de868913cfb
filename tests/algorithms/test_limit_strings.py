"""Rates, lists of limits, and the errors for invalid limits and options."""

import random
import re

import pytest

from ratelimit_asgi import Concurrency, ConfigError, LeakyBucket, Quota, Rule, TokenBucket
from ratelimit_asgi.algorithms import parse_limits


def parse_rates(text):
    return [(limit.amount, limit.period / 1_000_000) for limit in parse_limits(text)]


@pytest.mark.parametrize(
    "text",
    [
        *("100/minute", "100 per minute", "100/min", "100/m", "100 PER Minute", " 100 / minutes "),
        *("100/1minute", "100 per 1 minute", "100/60s", "100r/m", "100 requests per minute"),
        *("100 rpm", "100/60000ms", "100 a minute", "100\N{NO-BREAK SPACE}per\tminute", "100/min;"),
    ],
)
def test_rate_spellings_parse_to_same_limit(text):
    assert parse_rates(text) == [(100, 60)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10 per 5 seconds", [(10, 5)]),
        ("5/250ms", [(5, 0.25)]),
        ("1,000/hour", [(1000, 3600)]),
        ("1_000_000 per day", [(10**6, 86_400)]),
        ("3/1.5h", [(3, 5400)]),
        ("1000000000000/366 days", [(10**12, 366 * 86_400)]),
        ("5/second; 100/hour", [(5, 1), (100, 3600)]),
        ("5/second,1,000/hour|7/week", [(5, 1), (1000, 3600), (7, 604_800)]),
        (["5/second", ["100/hour", "5/s"]], [(5, 1), (100, 3600)]),
    ],
)
def test_rates_and_lists_parse_to_amounts_and_periods(text, expected):
    assert parse_rates(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("5/minuet", "5/minutesss", "2/second; 30 pre hour", "-1/minute", "", " ; ", "5", "/s"),
        *("1.5/second", "1,00/hour", "5/0s", "5/0.5ms", "1/367 days", "1000000000001/s"),
    ],
)
def test_invalid_limit_is_quoted_in_error(text):
    with pytest.raises(ConfigError, match=re.escape(repr(text))):
        Rule(text)


def test_bare_month_error_suggests_rolling_window_and_quota():
    with pytest.raises(ConfigError, match=r"'100/30 days'.*Quota\('100/month'\)"):
        Rule("100/month")


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: TokenBucket("1/s", burst=0), "burst must be an integer .*, got 0"),
        (lambda: LeakyBucket("1/s", queue=-1), "queue must be an integer .*, got -1"),
        (lambda: TokenBucket("1/s; 5/m"), "one integer amount"),
        (lambda: Quota("5/hour"), "day, week or month"),
        (lambda: Quota("5/day", tz="Mars/Olympus"), "'Mars/Olympus'.*Europe/Amsterdam"),
        (lambda: Concurrency(1.5), "must be an integer .*, got 1.5"),
        (lambda: Concurrency(1, lease="99ms"), "lease must be 100 ms or more.*'99ms'"),
        (lambda: Concurrency(1, max_wait=-1), "max_wait must be .*, got -1"),
        (lambda: Rule(100), "100 is not a limit"),
        (lambda: Rule([]), "is not a limit"),
        (lambda: Rule("9" * 2000 + "/s"), "over 1000 characters"),
    ],
)
def test_invalid_argument_error_names_fix(construct, message):
    with pytest.raises(ConfigError, match=message):
        construct()


def test_random_text_raises_config_error_or_round_trips():
    rng, parsed_count = random.Random(7), 0
    amounts = ["0", "5", "1,000", "1 000", "-1", "1e3", "٣", "9" * 40, ""]
    connectors = ["/", " per ", "r/", " ", "//", "\0", "rp", " in "]
    multiples = ["", "", "2", "0", "1.5", "999999999999", ".", "½"]
    units = ["s", "m", "MS", "hour", "Days", "month", "y", "ſ", "", ";", ",", " and "]  # noqa: RUF001
    for _ in range(20_000):
        text = "".join(
            rng.choice(part) for part in (amounts, connectors, multiples, units) * rng.randint(1, 2)
        )
        try:
            limits = parse_limits(text)
        except ConfigError:
            continue
        parsed_count += 1
        assert parse_limits("; ".join(map(str, limits))) == limits
    assert parsed_count > 200
