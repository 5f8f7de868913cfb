"""Builds the Lua script, and encodes checks as its arguments."""

import json
import threading
import time
from hashlib import sha1
from importlib.resources import files

from ratelimit_asgi._support.cache import BoundedCache
from ratelimit_asgi.algorithms import SECOND, Algorithm
from ratelimit_asgi.algorithms.base import read_lua_source
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.stores.steps import Step, StepMode

_PRELUDE = read_lua_source("prelude")
_DRIVER = files("ratelimit_asgi.stores.redis").joinpath("check.lua").read_text("utf-8")
# The driver's defaults for a step's cost, mode, action, receipt and manual time.
_DEFAULT_OPTIONS = 1, StepMode.CHARGE, "take", 0, None
_MAX_CACHED_CHECK_COUNT = 4096
# `Algorithm.lua_arguments` are valid for an hour.
_CACHE_TTL_SECONDS = 1800


class Script:
    """The prelude, the Lua implementation of each algorithm used so far, and the driver."""

    def __init__(self) -> None:
        self._algorithm_indexes: dict[str, int] = {}
        """Maps an algorithm's Lua source to its 1-based index in the script."""
        self._lock = threading.Lock()
        self.arguments = BoundedCache[tuple[Step, ...], bytes](_MAX_CACHED_CHECK_COUNT)
        """The results of `encode` on the server's clock."""
        self._arguments_expire = 0.0
        self.source = self.sha = ""

    def expire_arguments(self) -> None:
        """Clear `arguments` if they are too old. Call this before the first check of each batch."""
        if time.time() > self._arguments_expire:
            self.arguments.clear()
            self._arguments_expire = time.time() + _CACHE_TTL_SECONDS

    def encode(self, steps: tuple[Step, ...], now: int | None) -> bytes:
        """Return the script argument for one check, and add its algorithms to the script.

        `now` is Unix time in microseconds, or `None` for the server's clock.
        """
        if now is not None:
            return self._encode_steps(steps, now, manual_time=now)
        argument = self._encode_steps(steps, int(time.time() * SECOND), manual_time=None)
        return self.arguments.put(steps, argument)

    def _encode_steps(self, steps: tuple[Step, ...], now: int, manual_time: int | None) -> bytes:
        rows = []
        for step in steps:
            limit = step.policy.limit
            ttl_granularity = max(limit.period // 8, SECOND)
            options = [step.cost, step.mode, step.action, step.receipt, manual_time]
            # Parsing a value costs Redis about 1% of a check, so trailing defaults are omitted.
            while options and options[-1] == _DEFAULT_OPTIONS[len(options) - 1]:
                options.pop()
            index = self._register_algorithm(limit)
            rows.append([index, limit.lua_arguments(now), ttl_granularity, *options])
        return json.dumps(rows, separators=(",", ":")).encode()

    def _register_algorithm(self, limit: Algorithm) -> int:
        """Return the index of the Lua implementation of `limit`, adding it to the script if new."""
        if limit.lua is None:
            raise ConfigError(
                f"{type(limit).__name__} has no Lua implementation, so it cannot run on Redis; "
                "set its `lua` attribute, or use a memory or shared store"
            )
        with self._lock:
            indexes = self._algorithm_indexes
            if limit.lua not in indexes:
                indexes[limit.lua] = len(indexes) + 1
                loaders = "".join(f"function()\n{source}\nend,\n" for source in indexes)
                self.source = f"{_PRELUDE}\nlocal algorithms = {{\n{loaders}}}\n{_DRIVER}"
                self.sha = sha1(self.source.encode(), usedforsecurity=False).hexdigest()
            return indexes[limit.lua]
