"""A fixed window that is aligned to the calendar."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from typing import NamedTuple, override
from zoneinfo import ZoneInfo, available_timezones

from ratelimit_asgi.errors import ConfigError

from .base import Algorithm
from .fixed_window import FixedWindow
from .rates import DAY, SECOND, split_rate

NOMINAL_DAYS_BY_UNIT = {"day": 1, "week": 7, "month": 30}
_MINUTE = 60 * SECOND
# Matches `str(timezone(offset))`, and shorter forms such as "utc+2".
_UTC_OFFSET = re.compile(
    r"utc(?:(?P<sign>[+-])(?P<hours>[01]?[0-9]|2[0-3])"
    r"(?::(?P<minutes>[0-5][0-9])(?::(?P<seconds>[0-5][0-9](?:\.[0-9]{6})?))?)?)?"
)


class Quota(FixedWindow):
    """Admits an amount per calendar day, week (from Monday) or month.

    `tz` is the calendar's time zone: an IANA name, an offset such as `UTC+05:30`, or a `tzinfo`.
    """

    kind = "quota"
    refusal_type = "quota_exceeded"

    def __init__(self, rate: str, tz: str | tzinfo = UTC) -> None:
        self.amount, multiple, self.unit = split_rate(rate)
        if multiple != 1 or self.unit not in NOMINAL_DAYS_BY_UNIT:
            raise ConfigError(
                f"Quota({rate!r}) is not a calendar period; write per day, week or month, "
                "or use the rate alone for a rolling window"
            )
        self.capacity = self.amount
        self.period = NOMINAL_DAYS_BY_UNIT[self.unit] * DAY
        zone = tz if isinstance(tz, tzinfo) else _parse_zone(str(tz))
        # `ZoneInfo("UTC")` does not equal `UTC`, but the two quotas have the same text.
        self.zone = UTC if isinstance(zone, ZoneInfo) and zone.key == "UTC" else zone

    @override
    def get_window_end(self, window_start: int) -> int:
        return _get_boundaries(self.unit, self.zone, window_start // _MINUTE).current_end

    @override
    def lua_arguments(self, now: int) -> tuple[int, ...]:
        # Lua has no calendar, and Redis's clock may be in the previous or the next period.
        return *super().lua_arguments(now), *_get_boundaries(self.unit, self.zone, now // _MINUTE)

    @property
    @override
    def max_window_duration(self) -> int:
        return 31 * DAY if self.unit == "month" else self.period

    @override
    def is_unreachable_behind(self, outer: Algorithm, *, outer_cost: int, cost: int) -> bool:
        if isinstance(outer, Quota) and (outer.unit, outer.zone) == (self.unit, self.zone):
            # The windows coincide, so each overlaps only one of the outer quota's.
            return outer.capacity // outer_cost * cost < self.amount
        return super().is_unreachable_behind(outer, outer_cost=outer_cost, cost=cost)

    @property
    @override
    def span(self) -> str:
        return self.unit

    @property
    @override
    def identity(self) -> str:
        return f"{self.kind}:{self.unit}"

    @property
    @override
    def label(self) -> str:
        return f"quota per {self.unit}{format_zone_suffix(self.zone)}"

    def __str__(self) -> str:
        return super().__str__() + format_zone_suffix(self.zone)


def format_zone_suffix(zone: tzinfo) -> str:
    """Return the text that follows a quota in `zone`, such as ` in Asia/Tokyo`. UTC has none."""
    return "" if str(zone) == "UTC" else f" in {zone}"


@cache
def _get_zone_names() -> dict[str, str]:
    """Return the IANA zone names by their lower-case forms."""
    return {name.lower(): name for name in available_timezones()}


def _parse_zone(text: str) -> tzinfo:
    words = text.lower().split()
    if match := _UTC_OFFSET.fullmatch("".join(words)):
        offset = timedelta(
            hours=int(match["hours"] or 0),
            minutes=int(match["minutes"] or 0),
            seconds=float(match["seconds"] or 0),
        )
        return timezone(-offset if match["sign"] == "-" else offset)
    name = _get_zone_names().get(re.sub("_?/_?", "/", "_".join(words)))
    if name is None:
        raise ConfigError(
            f"unknown time zone {text!r}; use an IANA name such as 'Europe/Amsterdam' or an offset "
            "such as 'UTC+05:30' (on a system that has no zone database, pip install tzdata)"
        )
    return ZoneInfo(name)


class _Boundaries(NamedTuple):
    """The boundaries of three consecutive calendar periods, in Unix microseconds."""

    previous_start: int
    current_start: int
    current_end: int
    next_end: int


@lru_cache(maxsize=1024)
def _get_boundaries(unit: str, zone: tzinfo, unix_minute: int) -> _Boundaries:
    """Return the boundaries of the period that contains `unix_minute`, and of its neighbours."""
    today = datetime.fromtimestamp(unix_minute * 60, zone).date()
    offsets = -1, 0, 1, 2
    if unit == "month":
        months = [today.year * 12 + today.month - 1 + offset for offset in offsets]
        days = [date(month // 12, month % 12 + 1, 1) for month in months]
    else:
        start = today - timedelta(today.weekday() if unit == "week" else 0)
        days = [start + timedelta(offset * NOMINAL_DAYS_BY_UNIT[unit]) for offset in offsets]
    return _Boundaries(
        *(int(datetime.combine(day, time(), zone).timestamp()) * SECOND for day in days)
    )
