"""Identifies limits in snapshots, so that a lookup can use those that another worker applied."""

from functools import lru_cache
from secrets import token_hex
from weakref import WeakValueDictionary

from ratelimit_asgi.algorithms import Algorithm, format_limit, is_restorable, restore_limit

_CACHE_SIZE = 4096

# The cache of `get_limit_id` holds the strong references, and so bounds this dict.
_local_limits: WeakValueDictionary[str, Algorithm] = WeakValueDictionary()
_restore_cached_limit = lru_cache(maxsize=_CACHE_SIZE)(restore_limit)


@lru_cache(maxsize=_CACHE_SIZE)
def get_limit_id(limit: Algorithm) -> str:
    """Return the text of `limit` or, if that omits state, an ID valid only in this process."""
    if is_restorable(limit):
        return format_limit(limit)
    limit_id = f"#{token_hex(8)}"
    _local_limits[limit_id] = limit
    return limit_id


def find_limit(limit_id: str) -> Algorithm | None:
    """Return the limit with `limit_id`, or `None` if this process cannot restore it."""
    return _local_limits.get(limit_id) or _restore_cached_limit(limit_id)
