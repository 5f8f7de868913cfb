"""Validates option values. Each function raises `ConfigError` with the value and the fix."""

import math
from collections.abc import Iterable
from importlib.util import find_spec
from ipaddress import IPv4Network, IPv6Network

from ratelimit_asgi.errors import ConfigError


def require_bool(value: object, option: str) -> bool:
    """Return `value`, the value of `option`, if it is true or false."""
    # A string from the environment, such as "false", would be truthy.
    if value not in (True, False):
        raise ConfigError(f"{option} must be True or False, got {value!r}")
    return bool(value)


def require_seconds(
    value: object, option: str, *, positive: bool = False, finite: bool = False
) -> float:
    """Return `value`, the value of `option`, if it is a non-negative number of seconds.

    `positive` also rejects 0, and `finite` rejects infinity.
    """
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not (value > 0 if positive else value >= 0)
        or (finite and value == math.inf)
    ):
        raise ConfigError(
            f"{option} must be a {'finite ' if finite else ''}number of seconds"
            f"{' greater than 0' if positive else ', 0 or more'}, got {value!r}"
        )
    return value


def ensure_list(value: object) -> list[object]:
    """Return the value of an option that takes one item or several as a list. `None` is empty."""
    if isinstance(value, str | IPv4Network | IPv6Network) or not isinstance(value, Iterable):
        return [] if value is None else [value]
    return list(value)


def require_extra(extra: str, *modules: str) -> None:
    """Raise, with the install command for `extra`, unless each of `modules` is installed."""
    for module in modules:
        if find_spec(module) is None:
            raise ConfigError(
                f"{module} is not installed; in a checkout of ratelimit_asgi, "
                f'run: pip install ".[{extra}]" (the extra is ratelimit-asgi[{extra}])'
            )
