"""The text form of one limit, such as `10/second token-bucket burst 30`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import timezone

from ratelimit_asgi.errors import ConfigError

from .base import Algorithm
from .bucket import LeakyBucket, TokenBucket
from .concurrency import DEFAULT_LEASE, DEFAULT_MAX_WAIT, Concurrency
from .fixed_window import Ban, FixedWindow
from .quota import Quota, format_zone_suffix
from .rates import SECOND, format_duration, normalize_text, parse_amount, parse_duration
from .sliding_log import RollingWindow, SlidingLog
from .sliding_window import SlidingWindow

_RATE_ALGORITHMS: tuple[type[Algorithm], ...] = (
    RollingWindow,
    SlidingLog,
    SlidingWindow,
    FixedWindow,
    TokenBucket,
    LeakyBucket,
    Quota,
)
# No rate and no zone name contains a keyword, so the first keyword ends the rate.
_KEYWORD = re.compile(
    r"(?<![a-z])((?:fixed|sliding)[ _-]?window|sliding[ _-]?log|(?:token|leaky)[ _-]?bucket"
    r"|rolling|quota|concurrent|at[ _-]?once|burst|queue|max[ _-]?wait|lease)(?![a-z]) ?=?"
)
_BAN = re.compile(r"ban of ?(?P<duration>.+)")
_SECONDS = re.compile(r"(?P<number>inf|[0-9]+(?:\.[0-9]+)?(?:e[+-][0-9]+)?) ?(?:s|secs?|seconds?)?")


def format_limit(limit: Algorithm) -> str:
    """Return the canonical text of `limit`, which includes every option of a built-in algorithm.

    The text of any other algorithm starts with its rate and its `kind`.
    """
    text = str(limit)
    match limit:
        case Concurrency(kind=Concurrency.kind):
            if limit.max_wait != DEFAULT_MAX_WAIT:
                text += f" max-wait {abs(limit.max_wait)}"
            if limit.period != parse_duration(DEFAULT_LEASE):
                text += f" lease {format_duration(limit.period)}"
            return text
        case Quota(kind=Quota.kind, zone=timezone() as zone):
            # A `timezone` may have an arbitrary name, so write its offset.
            return f"{limit.rate} quota{format_zone_suffix(timezone(zone.utcoffset(None)))}"
        case RollingWindow(kind=RollingWindow.kind) | Ban(kind=Ban.kind):
            return text
    prefix = f"{limit.rate} {limit.kind}"
    return text if text.startswith(prefix) else prefix


def parse_limit(text: str) -> Algorithm:
    """Return the one built-in limit that `text` describes, in any letter case and spacing.

    It accepts the output of both `format_limit` and `str`. Invalid text raises `ConfigError`.
    """
    normalized = normalize_text(text, "limit", "100/minute")
    if ban := _BAN.fullmatch(normalized):
        return Ban(ban["duration"])
    rate, *tokens = map(str.strip, _KEYWORD.split(normalized))
    if not tokens:
        return RollingWindow(text)
    try:
        return _build_limit(rate, _collect_options(tokens))
    except ConfigError as error:
        raise ConfigError(f"in {text!r}: {error}") from None


def restore_limit(text: str) -> Algorithm | None:
    """Return the limit, built-in or not, whose `format_limit` is exactly `text`, or `None`.

    A user's algorithm must be imported, and constructible from its rate alone. This calls only
    constructors of `Algorithm` subclasses, so `text` may come from a store.
    """
    with suppress(ConfigError):
        if format_limit(limit := parse_limit(text)) == text:
            return limit
    for algorithm in _iterate_subclasses(Algorithm):  # type: ignore[type-abstract]
        if not hasattr(algorithm, "kind"):
            continue
        rate, separator, _ = text.partition(f" {algorithm.kind}")
        # A user's constructor may require other arguments, and may raise any exception.
        with suppress(Exception):
            if separator and format_limit(limit := algorithm(rate)) == text:
                return limit
    return None


def is_restorable(limit: Algorithm) -> bool:
    """Return whether `restore_limit` rebuilds an equal limit from the text of `limit`.

    It is false if the text omits state, such as an option of a user's algorithm.
    """
    return restore_limit(format_limit(limit)) == limit


def _iterate_subclasses(base: type[Algorithm]) -> Iterator[type[Algorithm]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


def _collect_options(tokens: list[str]) -> dict[str, str]:
    """Map each keyword in `tokens`, without its separator, to the value that follows it."""
    options: dict[str, str] = {}
    for spelling, value in zip(tokens[::2], tokens[1::2], strict=True):
        keyword = re.sub("[ _-]", "", spelling).replace("atonce", "concurrent")
        if keyword in options:
            raise ConfigError(f"{spelling!r} occurs twice; separate limits with ';'")
        options[keyword] = value
    return options


def _build_limit(rate: str, options: dict[str, str]) -> Algorithm:
    """Return the limit for `rate` (a concurrency limit's amount) and the keywords after it."""
    match options:
        case {"concurrent": "", **other} if other.keys() <= {"queue", "maxwait", "lease"}:
            return Concurrency(
                parse_amount(rate, "the amount"),
                parse_amount(other.get("queue", "0"), "queue"),
                _parse_seconds(other["maxwait"]) if "maxwait" in other else DEFAULT_MAX_WAIT,
                lease=other.get("lease", DEFAULT_LEASE),
            )
        case {"burst": burst, **other} if other in ({}, {"tokenbucket": ""}):
            return TokenBucket(rate, parse_amount(burst, "burst"))
        case {"queue": queue, **other} if other in ({}, {"leakybucket": ""}):
            return LeakyBucket(rate, parse_amount(queue, "queue"))
        case {"quota": zone, **other} if not other and zone.startswith("in "):
            return Quota(rate, zone.removeprefix("in "))
    for algorithm in _RATE_ALGORITHMS:
        if options == {algorithm.kind.replace("-", ""): ""}:
            return algorithm(rate)
    raise ConfigError(
        "invalid options; write one algorithm and its own options, such as '100/minute "
        "fixed-window', '10/second burst 30', '10/second queue 20', '1000/day quota in "
        "Europe/Amsterdam' or '5 concurrent queue 10', and separate limits with ';'"
    )


def _parse_seconds(text: str) -> float:
    """Return the seconds in `text`: a number (which may be 0 or `inf`) or a duration."""
    if match := _SECONDS.fullmatch(text):
        number = match["number"]
        return int(number) if number.isdigit() else float(number)
    return parse_duration(text) / SECOND
