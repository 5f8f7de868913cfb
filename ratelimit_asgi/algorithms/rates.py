"""Parses, validates and formats amounts, rates and durations. Times are integer microseconds."""

import re
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import SupportsInt, cast

from ratelimit_asgi.errors import ConfigError

MILLISECOND = 1000
SECOND = 1000 * MILLISECOND
DAY = 86_400 * SECOND
MAX_AMOUNT = 10**12
MAX_PERIOD = 366 * DAY
MAX_TEXT_LENGTH = 1000

_UNIT_DURATIONS = {
    "week": 7 * DAY,
    "day": DAY,
    "hour": 3600 * SECOND,
    "minute": 60 * SECOND,
    "second": SECOND,
    "millisecond": MILLISECOND,
}
_UNITS_BY_SPELLING = {
    spelling: unit
    for unit, abbreviations in {
        "millisecond": "ms msec msecs milli millis",
        "second": "s sec secs",
        "minute": "m min mins",
        "hour": "h hr hrs",
        "day": "d",
        "week": "w wk wks",
        "month": "mo mos mon mth",
        "year": "y yr yrs",
    }.items()
    for spelling in (unit, f"{unit}s", *abbreviations.split())
}
_AMOUNT = r"(?P<amount>[0-9]{1,30}|[1-9][0-9]{0,2}(?:[,_ ][0-9]{3}){1,9})"
_COUNTED_NOUN = r" ?(?:r|reqs?|requests?|calls?|hits?|times?|tokens?|units?|messages?)?"
_DURATION = r"(?P<multiple>[0-9]{1,12}(?:\.[0-9]{1,6})?)? ?(?P<unit>[a-z]+)\.?"
_RATE = re.compile(
    _AMOUNT + _COUNTED_NOUN + r" ?(?:/|per|every|each|in |an? |(?<=r)p(?=[smhd]$)) ?" + _DURATION
)


def normalize_text(text: object, description: str, example: str) -> str:
    """Return `text` in lower case, with single spaces.

    If it is not a string or is too long, the error calls it a `description` and shows `example`.
    """
    if not isinstance(text, str):
        raise ConfigError(f"{text!r} is not a {description}; pass a string such as {example!r}")
    if len(text) > MAX_TEXT_LENGTH:
        raise ConfigError(
            f"the {description} {text[:40]!r}... is over {MAX_TEXT_LENGTH} characters long"
        )
    return " ".join(text.lower().split())


def parse_amount(text: str, option: str) -> int:
    """Return the integer in the normalized `text`, such as `1,000` or `5 requests`, of `option`."""
    match = re.fullmatch(_AMOUNT + _COUNTED_NOUN, text)
    return require_integer(_remove_digit_groups(match["amount"]) if match else text, option)


def _remove_digit_groups(digits: str) -> int:
    return int(re.sub("[,_ ]", "", digits))


def split_rate(text: str) -> tuple[int, Fraction, str]:
    """Return the amount, the number of time units, and the unit's full name in the rate `text`."""
    match = _RATE.fullmatch(normalize_text(text, "limit", "100/minute"))
    if match is None or match["unit"] not in _UNITS_BY_SPELLING:
        raise ConfigError(
            f"cannot parse the limit {text!r}; write one integer amount and a period, such as "
            "'100/minute' or '10 per 5 seconds' (ms, second, minute, hour, day or week)"
        )
    amount = require_integer(_remove_digit_groups(match["amount"]), f"the amount in {text!r}")
    return amount, Fraction(match["multiple"] or 1), _UNITS_BY_SPELLING[match["unit"]]


@lru_cache(maxsize=1024)
def parse_rate(text: str) -> tuple[int, int]:
    """Return the amount and the period, in microseconds, of a rate such as `100/minute`."""
    amount, multiple, unit = split_rate(text)
    if unit not in _UNIT_DURATIONS:
        days = multiple * (30 if unit == "month" else 365)
        raise ConfigError(
            f"the limit {text!r} is ambiguous, because {unit}s differ in length; write "
            f"'{amount}/{days} days' for a rolling window, or '{amount}/month quota' or "
            f"Quota('{amount}/month') for calendar months"
        )
    return amount, _require_period(multiple * _UNIT_DURATIONS[unit], text)


def parse_duration(duration: str | timedelta) -> int:
    """Return the microseconds in a `timedelta` or a string such as `15 minutes`."""
    if isinstance(duration, timedelta):
        return _require_period(Fraction(duration // timedelta(microseconds=1)), duration)
    match = re.fullmatch(_DURATION, normalize_text(duration, "duration", "15 minutes"))
    if match is None or (unit := _UNITS_BY_SPELLING.get(match["unit"])) not in _UNIT_DURATIONS:
        raise ConfigError(
            f"cannot parse the duration {duration!r}; write one number and one unit, such as "
            "'90 seconds', '15 minutes' or '30 days'"
        )
    return _require_period(Fraction(match["multiple"] or 1) * _UNIT_DURATIONS[unit], duration)


def _require_period(microseconds: Fraction, source: object) -> int:
    if microseconds % MILLISECOND or not 0 < microseconds <= MAX_PERIOD:
        raise ConfigError(
            f"the duration in {source!r} must be a multiple of 1 ms, from 1 ms to 366 days"
        )
    return int(microseconds)


def format_duration(duration: int) -> str:
    """Return `duration` (microseconds) in the largest unit that divides it, such as `1 minute`."""
    unit, count = next(
        (unit, duration // unit_duration)
        for unit, unit_duration in _UNIT_DURATIONS.items()
        if duration % unit_duration == 0
    )
    return f"1 {unit}" if count == 1 else f"{count} {unit}s"


def require_integer(value: object, option: str, minimum: int = 0) -> int:
    """Return `value`, the value of `option`, if it is an integer from `minimum` to `MAX_AMOUNT`."""
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= MAX_AMOUNT:
        raise ConfigError(f"{option} must be an integer from {minimum} to 10**12, got {value!r}")
    return value


def require_cost(value: object) -> int:
    """Return the cost `value` as a non-negative `int`.

    A cost above `MAX_AMOUNT` is clamped to `MAX_AMOUNT + 1`, which Lua still holds exactly.
    """
    if type(value) is int and 0 <= value <= MAX_AMOUNT:
        return value
    if isinstance(value, bool) or not isinstance(value, Real | Decimal) or value < 0 or value % 1:
        raise ConfigError(
            f"the cost must be an integer of 0 or more, got {value!r}; round a fraction up with "
            "math.ceil, and refund units by calling charge.settle() with the actual cost"
        )
    return min(int(cast(SupportsInt, value)), MAX_AMOUNT + 1)
