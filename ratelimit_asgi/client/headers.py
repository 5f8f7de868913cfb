"""Parses `Retry-After` and rate limit headers. A malformed header is treated as absent."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import NamedTuple

MAX_DELAY = 3600  # seconds

_MAX_FIELD_LENGTH = 2048
_CLOCK_TOLERANCE = 3  # seconds: `Date` is rounded down, and servers cache it
_MIN_TIMESTAMP = 10**9  # as a delay in seconds, this would be 31 years

_PREFIXES = ("ratelimit-", "x-ratelimit-", "x-rate-limit-")
_COUNTER_HEADER_NAMES = [(f"{prefix}remaining", f"{prefix}reset") for prefix in _PREFIXES]
_LIMIT_HEADER_NAMES = {
    name.encode(): name
    for names in [
        ("age", "date", "retry-after", "ratelimit", "ratelimit-policy"),
        *_COUNTER_HEADER_NAMES,
    ]
    for name in names
}

_SECONDS = re.compile(r"[0-9]++(?:\.[0-9]++)?")

# A structured list (RFC 9651), such as: "second";a=4;w=1, "day";a=900;w=3600
_VALUE = r'"(?:[^"\\]|\\.)*+"|[^\s",;]++'
_PARAMETER = re.compile(rf" *; *([a-z*][a-z0-9_.*-]*+)(?:=({_VALUE}))?")
_MEMBER = re.compile(
    rf"\s*+(?P<name>{_VALUE})(?P<parameters>(?:{_PARAMETER.pattern})*+)\s*+(?:,|\Z)"
)


class Capacity(NamedTuple):
    """The server admits `remaining` more requests within the next `reset_after` seconds.

    The limit is `quota` requests per `period` seconds. Both are 0 if the server omits them.
    """

    remaining: int
    reset_after: float
    quota: int = 0
    period: int = 0


def parse_retry_after(
    value: str | bytes | float | None, now: datetime | None = None, cap: float = MAX_DELAY
) -> float | None:
    """Return the delay that a `Retry-After` value requests, from 0 to `cap` seconds.

    `value` is a number of seconds or an HTTP date. A date is compared with `now`, an aware
    datetime that defaults to the current time. Return `None` if `value` is `None` or malformed.
    """
    if value is None:
        return None
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    if (seconds := _parse_seconds(text.strip())) is None:
        if (date := _parse_date(text)) is None:
            return None
        seconds = (date - (now or datetime.now(UTC))).total_seconds()
    return min(max(seconds, 0.0), cap)


def extract_limit_headers(raw_headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Return the headers that this module parses, by lower-case name. Repeats are joined."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw_headers:
        if name := _LIMIT_HEADER_NAMES.get(raw_name.lower()):
            value = raw_value.decode("latin-1").strip()
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def read_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the uncapped `Retry-After` delay in seconds, or `None` if there is none."""
    return parse_retry_after(headers.get("retry-after"), _get_server_time(headers), cap=math.inf)


def read_capacity(headers: Mapping[str, str]) -> Capacity | None:
    """Return the most restrictive capacity that `headers` report, or `None` if there is none."""
    if "age" in headers and _parse_integer(headers["age"]):
        return None  # a cached response is stale, and may describe another client
    if "ratelimit" in headers:
        capacities = _parse_capacities(headers["ratelimit"], headers.get("ratelimit-policy", ""))
        if capacities is not None:
            return min(
                capacities,
                key=lambda capacity: (capacity.remaining, -capacity.reset_after),
                default=None,
            )
    for remaining_name, reset_name in _COUNTER_HEADER_NAMES:
        if remaining_name in headers:
            remaining = _parse_integer(headers[remaining_name])
            reset_after = _parse_reset(headers.get(reset_name, "1"), headers)
            if remaining is not None and reset_after is not None:
                return Capacity(remaining, reset_after)
    return None


def _parse_capacities(field: str, policy_field: str) -> list[Capacity] | None:
    """Return each request limit's capacity in a `RateLimit` field, or `None` if it is malformed."""
    if not (members := _parse_structured_list(field)):
        return None
    policies = _parse_policies(policy_field)
    capacities = []
    for name, member in members.items():
        remaining = _parse_integer(member.get("a") or member.get("r"))
        reset_after = _parse_integer(member.get("w") or member.get("t", "1"))
        if remaining is None or reset_after is None:
            return None
        quota, period, unit = policies.get(name, (0, 0, "requests"))
        # Limits on bytes or concurrent requests do not decrease by one per request.
        if unit == "requests":
            cost = _parse_integer(member.get("c")) or 1
            capacities.append(Capacity(remaining // cost, reset_after, quota // cost, period))
    return capacities


@lru_cache(maxsize=32)  # a host repeats its policy on every response
def _parse_policies(field: str) -> Mapping[str, tuple[int, int, str]]:
    """Return the quota, period and unit of each policy in a `RateLimit-Policy` field, by name."""
    return {
        name: (
            _parse_integer(policy.get("q")) or 0,
            _parse_integer(policy.get("w")) or 0,
            policy.get("qu", "requests").strip('"'),
        )
        for name, policy in _parse_structured_list(field).items()
    }


def _parse_structured_list(field: str) -> dict[str, dict[str, str]]:
    """Return each list member's parameters by member name, or `{}` if `field` is malformed."""
    members = {}
    position = 0
    while position < len(field) <= _MAX_FIELD_LENGTH:
        if not (member := _MEMBER.match(field, position)):
            return {}
        members[member["name"].strip('"').lower()] = dict(_PARAMETER.findall(member["parameters"]))
        position = member.end()
    return members


def _parse_reset(value: str, headers: Mapping[str, str]) -> float | None:
    """Return the seconds until a reset. `value` is a delay, Unix seconds or Unix milliseconds."""
    number = _parse_seconds(value)
    if number is None or number < _MIN_TIMESTAMP:
        return number
    timestamp = number if number < _MIN_TIMESTAMP * 1000 else number / 1000
    return max(timestamp - _get_server_time(headers).timestamp(), 0.0)


def _get_server_time(headers: Mapping[str, str]) -> datetime:
    """Return the server's current time, or the more precise local time if the two agree."""
    now = datetime.now(UTC)
    date = _parse_date(headers.get("date", ""))
    return date if date and abs((date - now).total_seconds()) > _CLOCK_TOLERANCE else now


@lru_cache(maxsize=32)  # `Date` changes once a second
def _parse_date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except ValueError:
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)  # asctime has no time zone


def _parse_seconds(text: str) -> float | None:
    return float(text) if _SECONDS.fullmatch(text) else None


def _parse_integer(text: str | None) -> int | None:
    return int(text) if text and len(text) <= 15 and text.isascii() and text.isdigit() else None
