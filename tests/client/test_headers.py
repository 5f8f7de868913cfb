"""Parsing `Retry-After` and the rate limit headers."""

import random
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from ratelimit_asgi.client import parse_retry_after
from ratelimit_asgi.client.headers import (
    Capacity,
    extract_limit_headers,
    read_capacity,
    read_retry_after,
)

NOW = datetime(2027, 1, 5, 12, 0, 0, tzinfo=UTC)


def parse_headers(*lines):
    return extract_limit_headers([line.encode("latin-1").partition(b":")[::2] for line in lines])


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("30", 30),
        (" 30\t", 30),
        ("0", 0),
        (30, 30),
        (b"30", 30),
        ("1.5", 1.5),
        ("604800", 3600),
        pytest.param("9" * 5000, 3600, id="5000 digits"),
        ("Tue, 05 Jan 2027 12:00:45 GMT", 45),
        ("Tuesday, 05-Jan-27 12:00:45 GMT", 45),
        ("Tue Jan  5 12:00:45 2027", 45),
        ("Tue, 05 Jan 2027 13:00:45 +0100", 45),
        ("Tue, 05 Jan 2027 11:00:00 GMT", 0),
        ("Tue, 12 Jan 2027 12:00:00 GMT", 3600),
        ("Fri, 31 Dec 9999 23:59:59 -2300", 3600),
    ],
)
def test_parse_retry_after_reads_seconds_and_dates(value, seconds):
    assert parse_retry_after(value, NOW) == seconds


@pytest.mark.parametrize(
    "value",
    [None, "", "soon", "-5", "nan", "inf", "1e3", "1_0", "²", "٣", "30, 40", "32 Jan 2027 0:00"],
)
def test_parse_retry_after_returns_none_for_malformed_value(value):
    assert parse_retry_after(value, NOW) is None


def test_parse_retry_after_applies_custom_cap():
    assert parse_retry_after("604800", cap=10) == 10


def test_parse_retry_after_defaults_to_current_time():
    value = format_datetime(datetime.now(UTC) + timedelta(seconds=1000), usegmt=True)
    assert parse_retry_after(value) == pytest.approx(1000, abs=30)


def test_skewed_date_header_sets_reference_time():
    date = "Date: Mon, 01 Jan 2018 00:00:00 GMT"
    assert read_retry_after(parse_headers(date, "Retry-After: Mon, 01 Jan 2018 00:00:45 GMT")) == 45
    for reset in ["1514764820", "1514764820000"]:
        headers = parse_headers(date, "X-RateLimit-Remaining: 0", f"X-RateLimit-Reset: {reset}")
        assert read_capacity(headers) == Capacity(0, 20)


def test_reset_timestamp_without_date_uses_local_clock():
    reset = datetime.now(UTC).timestamp() + 1000
    capacity = read_capacity(
        parse_headers("X-RateLimit-Remaining: 3", f"X-RateLimit-Reset: {reset}")
    )
    assert capacity.reset_after == pytest.approx(1000, abs=30)


@pytest.mark.parametrize(
    ("lines", "capacity"),
    [
        (['RateLimit: "api";a=7;w=12'], (7, 12)),
        (['RateLimit: "api";r=7;t=12'], (7, 12)),
        (["ratelimit: api; a=7; w=12; pk=:cHJvamVjdA==:; new"], (7, 12)),
        (['RateLimit: "api";a=7'], (7, 1)),
        (['RateLimit: "api";a=7;w=12;c=3'], (2, 12)),
        ([r'RateLimit: "a,b;a=0\";w=9";a=7;w=12'], (7, 12)),
        (['RateLimit: "s";a=9;w=1, "day";a=2;w=900'], (2, 900)),
        (['RateLimit: "s";a=0;w=1', 'RateLimit: "m";a=0;w=40'], (0, 40)),
        (['RateLimit: "API";a=7;w=2', 'RateLimit-Policy: x;q=1, "api";q=20;w=60'], (7, 2, 20, 60)),
        (['RateLimit: "api";a=7;w=12', "RateLimit-Policy: ;;"], (7, 12)),
        (['RateLimit: "api";a=7;w=12', "X-RateLimit-Remaining: 1"], (7, 12)),
        (["RateLimit: ;;", "X-RateLimit-Remaining: 1", "X-RateLimit-Reset: 2.5"], (1, 2.5)),
        (["RateLimit-Remaining: 4", "RateLimit-Reset: 30"], (4, 30)),
        (["X-Rate-Limit-Remaining: 4", "X-Rate-Limit-Reset: 1000000000"], (4, 0)),
        (["X-RateLimit-Remaining: 4", "Age: 0"], (4, 1)),
    ],
)
def test_read_capacity_returns_most_restrictive_limit(lines, capacity):
    assert read_capacity(parse_headers(*lines)) == Capacity(*capacity)


@pytest.mark.parametrize(
    "lines",
    [
        [],
        ["RateLimit:"],
        ['RateLimit: "api"'],
        ['RateLimit: "api;a=0;w=5'],
        ['RateLimit: "api";a=-1;w=5'],
        ['RateLimit: "api";a=0;w=soon'],
        ['RateLimit: "api";a=0;w=5 junk'],
        ['RateLimit: "api";a=0;w=' + "9" * 16],
        ["RateLimit: " + '"api";a=0;w=5,' * 1000],
        ["X-RateLimit-Remaining: ²"],
        ["X-RateLimit-Remaining: 0", "X-RateLimit-Reset: nan"],
        ["X-RateLimit-Reset: 30"],
        ['RateLimit: "api";a=0;w=5', "Age: 12"],
        [
            'RateLimit: "jobs";a=0;w=1',
            'RateLimit-Policy: "jobs";q=1;qu="concurrent-requests"',
            "X-RateLimit-Remaining: 0",
        ],
    ],
)
def test_read_capacity_ignores_malformed_cached_and_other_unit_headers(lines):
    assert read_capacity(parse_headers(*lines)) is None


VALID_VALUES = {
    "Retry-After": ["30", "Tue, 05 Jan 2027 12:00:45 GMT", "Tuesday, 05-Jan-27 12:00:45 +0100"],
    "Date": ["Tue Jan  5 12:00:45 2027", "Fri, 31 Dec 9999 23:59:59 GMT"],
    "RateLimit": ['"api";a=7;w=12;c=2', r'"a\"b";r=0;t=1, day;a=9;pk=:AA==:'],
    "RateLimit-Policy": ['"api";q=20;w=60;qu="requests"'],
    "X-RateLimit-Remaining": ["0", "17"],
    "X-RateLimit-Reset": ["30.5", "1799150445", "1799150445000"],
    "Age": ["0"],
}
FRAGMENTS = [
    *'0123456789 \t,;=:."\\-+e\x00\xb2\xff',
    "9" * 20,
    "9" * 5000,
    "GMT",
    "Jan",
    ";a=",
    "nan",
]


def mutate_text(text, rng):
    for _ in range(rng.choice([0, 1, 1, 2, 6])):
        index = rng.randrange(len(text) + 1)
        text = (
            text[:index]
            + rng.choice(["", rng.choice(FRAGMENTS)])
            + text[index + rng.randrange(4) :]
        )
    return text


def test_mutated_headers_never_raise_or_yield_negative_values():
    rng = random.Random(429)
    outcomes = set()
    for _ in range(20_000):
        names = rng.choices(list(VALID_VALUES), k=rng.randrange(1, 8))
        headers = parse_headers(
            *(f"{name}: {mutate_text(rng.choice(VALID_VALUES[name]), rng)}" for name in names)
        )
        capped = parse_retry_after(headers.get("retry-after"), NOW)
        delay, capacity = read_retry_after(headers), read_capacity(headers)
        assert (capped is None) == (delay is None), headers
        assert delay is None or (0 <= capped <= 3600 and delay >= 0), headers
        assert capacity is None or all(value >= 0 for value in capacity), headers
        outcomes.add((delay is None, capacity is None))
    assert len(outcomes) == 4


def test_random_valid_field_yields_most_restrictive_member():
    rng = random.Random(9651)
    for _ in range(2000):
        limits = [(rng.randrange(5), rng.randrange(10**6)) for _ in range(rng.randint(1, 4))]
        members = []
        for index, (remaining, seconds) in enumerate(limits):
            name = "".join(rng.choices([*"aw=0,; ", r"\"", r"\\"], k=rng.randrange(8)))
            remaining_key, reset_key = rng.choice(["aw", "rt"])
            parameters = [
                f"{remaining_key}={remaining}",
                f"{reset_key}={seconds}",
                f'note="{name}"',
                "flag",
            ]
            rng.shuffle(parameters)
            members.append(rng.choice([";", "; "]).join([f'"{index}{name}"', *parameters]))
        min_remaining = min(remaining for remaining, _ in limits)
        max_reset_after = max(
            seconds for remaining, seconds in limits if remaining == min_remaining
        )
        field = "RateLimit: " + rng.choice([",", ", ", " ,\t"]).join(members)
        expected = Capacity(min_remaining, max_reset_after)
        assert read_capacity(parse_headers(field)) == expected, field
