"""Converts the value of a `limit` option to algorithms."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ratelimit_asgi.errors import ConfigError

from .base import Algorithm
from .bucket import Bucket
from .text import parse_limit

type Limit = str | Algorithm | Sequence[str | Algorithm]

# A comma between digits groups thousands: in "burst 30,100/minute" it would be ambiguous.
_SEPARATOR = re.compile(r"[;|\n]|(?<![0-9]),|,(?![0-9])|\band\b", re.IGNORECASE)


def parse_limits(limit: Limit) -> tuple[Algorithm, ...]:
    """Return the distinct algorithms in `limit`: a string, an algorithm, or a list of either."""
    if isinstance(limit, str):
        return _parse_text(limit)
    if isinstance(limit, Algorithm):
        return (limit,)
    if not isinstance(limit, list | tuple) or not limit:
        raise ConfigError(
            f"{limit!r} is not a limit; pass a string such as '100/minute', an algorithm such as "
            "TokenBucket('10/second'), or a list of them"
        )
    return _combine_limits((part for item in limit for part in parse_limits(item)), limit)


def split_limits(text: str) -> list[str]:
    """Return the text of each limit in `text`. If there is none, return `text` as the only item."""
    return [part.strip() for part in _SEPARATOR.split(text) if part.strip()] or [text]


@lru_cache(maxsize=1024)
def _parse_text(text: str) -> tuple[Algorithm, ...]:
    parts = split_limits(text)
    try:
        limits = [parse_limit(part) for part in parts]
    except ConfigError as error:
        if len(parts) > 1:
            raise ConfigError(f"in {text[:200]!r}: {error}") from None
        raise
    # As a limit, a ban would start at every client's first request.
    if any(limit.is_ban for limit in limits):
        raise ConfigError(
            f"the limit {text[:200]!r} contains a ban; use the option ban='15 minutes' instead"
        )
    return _combine_limits(limits, text)


def _combine_limits(limits: Iterable[Algorithm], source: Limit) -> tuple[Algorithm, ...]:
    """Return `limits` without duplicates. If two conflict, the error quotes `source`."""
    distinct = tuple(dict.fromkeys(limits))
    buckets = [limit for limit in distinct if isinstance(limit, Bucket)]
    if len({bucket.identity for bucket in buckets}) < len(buckets):
        raise ConfigError(
            f"two buckets in {source!r} have the same period, so they would share a counter; "
            "put each in its own Rule"
        )
    return distinct
