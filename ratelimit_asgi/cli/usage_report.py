"""Prints the report of the `inspect` and `reset` commands."""

import json
import math
from collections.abc import Iterator

from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.keys.builtin import BuiltinKeyFunction
from ratelimit_asgi.stores.steps import EVERYONE

from .formatting import format_function, print_table
from .selection import Selection
from .usage import UsageRow

_HEADINGS = "RULE", "LIMIT", "KEY", "USED", "REMAINING", "STATE"
_SECONDS_BY_UNIT = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_LIMIT_HINT = "If a limit function or a direct call uses an uncommon period, add --limit."


def print_usage_report(rows: list[UsageRow], selections: list[Selection], *, as_json: bool) -> None:
    """Print the `rows` found for `selections`, as JSON or as a table with hints.

    Raise `ConfigError` if there are no rows and `--rule` matches no rule or route.
    """
    if not rows and (error := selections[0].unknown_rule_error):
        raise ConfigError(f"{error}. {_LIMIT_HINT}")
    if as_json:
        print(json.dumps({"counts": rows}, indent=2))
        return
    if rows:
        print_table(_HEADINGS, map(_format_cells, rows))
    else:
        stores = " or ".join(dict.fromkeys(str(selection.store) for selection in selections))
        print(f"This client has no counters and no bans in {stores}.")
    for hint in _iterate_hints({row["rule"] for row in rows}, selections):
        print(hint)


def _iterate_hints(found_names: set[str], selections: list[Selection]) -> Iterator[str]:
    """Yield hints for rules whose counters may have a period or a key computed at run time."""
    if {probe.name for selection in selections for probe in selection.probes} - found_names:
        yield _LIMIT_HINT
    key_functions, matched_key_functions = set(), set()
    for attached in (attached for selection in selections for attached in selection.rules):
        if not isinstance(attached.key, BuiltinKeyFunction):
            key_functions.add(name := format_function(attached.key))
            if found_names.intersection(attached.bound.names):
                matched_key_functions.add(name)
    if unmatched := sorted(key_functions - matched_key_functions):
        yield (
            f"No counter was found for the key functions {', '.join(unmatched)}. "
            "Specify the function's return value; for a tuple, its parts in order."
        )


def _format_cells(row: UsageRow) -> list[str]:
    values = row["rule"], row["limit"], row["key"], row["used"], row["remaining"]
    return [*("-" if value is None else str(value) for value in values), _format_state(row)]


def _format_state(row: UsageRow) -> str:
    is_banned = row["refusal"] == "banned"
    if row.get("cleared"):
        return "lifted" if is_banned else "cleared"
    if "cleared" in row:
        return "kept: shared by all clients" if row["key"] == EVERYONE else "kept: slot in use"
    if row["refusal"] is None:
        return f"resets in {_format_seconds(row['reset_after'])}"
    state = "banned" if is_banned else "refused"
    if row["retry_after"] is not None:
        state += f" for {_format_seconds(row['retry_after'])}"
    return f"would be {state}" if row["shadow"] else state


def _format_seconds(seconds: float) -> str:
    """Return the two largest nonzero units of `seconds`, such as `23h 58m`."""
    remainder, parts = math.ceil(seconds), []
    for unit, unit_seconds in _SECONDS_BY_UNIT.items():
        unit_count, remainder = divmod(remainder, unit_seconds)
        if unit_count:
            parts.append(f"{unit_count}{unit}")
    return " ".join(parts[:2])
