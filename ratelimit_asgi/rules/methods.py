"""The HTTP methods under which requests are counted."""

from collections.abc import Iterable
from http import HTTPMethod

from starlette.types import Scope

from ratelimit_asgi._support.validation import ensure_list
from ratelimit_asgi.errors import ConfigError

WEBSOCKET = "WEBSOCKET"
METHODS = frozenset(
    {*HTTPMethod.__members__, WEBSOCKET, "QUERY", "PURGE", "SEARCH", "REPORT"}
    | {"PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK"}
)
_NORMALIZED_METHODS = {method: method for method in METHODS} | {"HEAD": "GET"}


def normalize_method(scope: Scope) -> str:
    """Return the method that a request counts under. All unknown methods share one counter."""
    return _NORMALIZED_METHODS.get(scope.get("method", WEBSOCKET), "OTHER")


def parse_methods(value: str | Iterable[str]) -> frozenset[str]:
    """Return the normalized methods in `value`, a rule's `methods` option."""
    methods = " ".join(map(str, ensure_list(value))).replace(",", " ").upper().split()
    if not methods or not METHODS.issuperset(methods):
        raise ConfigError(
            f"cannot parse methods={value!r}; list methods such as ['GET', 'POST'] or "
            "'WEBSOCKET', or omit the option to match all"
        )
    return frozenset(_NORMALIZED_METHODS[method] for method in methods)
