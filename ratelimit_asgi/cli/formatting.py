"""Text formatting that the commands share."""

import re
from collections.abc import Iterable, Sequence

from ratelimit_asgi.keys.builtin import BuiltinKeyFunction
from ratelimit_asgi.rules.rule import Rule
from ratelimit_asgi.stores.urls import redact_url

_URL = re.compile(r"""[\w+.-]+://(?:.*@)?[^\s'"]*""")


def redact_message(message: str) -> str:
    """Return the first line of a third party's error `message`, without credentials in URLs.

    Later lines are dropped because they may list settings.
    """
    return _URL.sub(lambda url: redact_url(url[0]), message.partition("\n")[0])


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `headings` and `rows` in left-aligned columns."""
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        print("  ".join(map(str.ljust, cells, widths, strict=True)).rstrip())


def format_function(function: object) -> str:
    """Return the source-like name of a built-in key function, a user's function or a `Depends`."""
    if isinstance(function, BuiltinKeyFunction):
        return repr(function)
    function = getattr(function, "dependency", function)
    function = getattr(function, "func", function)
    return f"{getattr(function, '__name__', type(function).__name__)}()"


def format_limits(rule: Rule) -> list[str]:
    """Return the text of each constant limit of `rule`, or the name of its limit function."""
    if rule.limit_provider is None:
        return [str(limit) for limit in rule.limits]
    return [format_function(getattr(rule.limit_provider, "depends", rule.limit_provider))]
