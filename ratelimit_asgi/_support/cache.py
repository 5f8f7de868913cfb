"""A size-bounded cache whose lookups cost no more than a dict's."""


class BoundedCache[K, V](dict[K, V]):
    """A dict that is cleared when `put` would exceed `max_size` entries.

    Unlike an LRU cache it does no bookkeeping on a hit.
    """

    __slots__ = ("_max_size",)

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size

    def put(self, key: K, value: V) -> V:
        """Store `value` under `key`, and return it."""
        if len(self) >= self._max_size:
            self.clear()
        self[key] = value
        return value
