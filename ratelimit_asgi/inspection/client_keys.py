"""Converts an operator's description of a client to stored keys, so that no scan is needed."""

import re
from collections.abc import Iterable, Sequence
from itertools import product

from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.keys import header, ip, user
from ratelimit_asgi.keys.addresses import pack_address
from ratelimit_asgi.keys.builtin import EncodedKey, HeaderKey
from ratelimit_asgi.keys.encoding import encode_key
from ratelimit_asgi.keys.proxies import TrustedProxies
from ratelimit_asgi.stores.steps import EVERYONE

# The number of candidate keys grows exponentially with the number of parts.
_MAX_PART_COUNT = 4
_ENCODED_KEY = re.compile(r"\([!-~]*\)|(ip|user|key):[!-~]*|[a-z0-9_.-]+:#[\w-]{16}", re.ASCII)
_PREFIXED_VALUE = re.compile(r"([\w.-]{1,64})\s*[:=](\s*)(\S.*)", re.ASCII | re.DOTALL)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def list_candidate_keys(parts: Sequence[str], key_functions: Iterable[object] = ()) -> list[str]:
    """Return the stored keys that the operator's input `parts` may denote.

    A part is an address, a user, a key function's result, `Header-Name: value`, a stored key, or
    the value of a header that one of `key_functions` reads. Several parts denote a tuple.
    """
    _validate_parts(parts)
    header_keys = {
        repr(function): function for function in key_functions if isinstance(function, HeaderKey)
    }
    combinations = product(*[_list_interpretations(part, header_keys.values()) for part in parts])
    proxies = TrustedProxies()
    keys = [
        encode_key(values if len(values) > 1 else values[0], proxies) for values in combinations
    ]
    return list(dict.fromkeys(keys))


def _validate_parts(parts: Sequence[str]) -> None:
    # The errors omit the input, which may be an API key.
    if len(parts) > _MAX_PART_COUNT:
        raise ConfigError(
            f"a tuple key must have at most {_MAX_PART_COUNT} parts, got {len(parts)}"
        )
    if not (parts and all(map(str.strip, parts))):
        raise ConfigError(
            "the client is empty; specify an address, a user, a header value or a key"
        )
    if any(map(_SURROGATE.search, parts)):
        raise ConfigError("the client is not valid Unicode; specify it as UTF-8 text")


def _list_interpretations(part: str, header_keys: Iterable[HeaderKey]) -> list[str]:
    """Return the key values that `part` may denote: `EncodedKey`s and unencoded strings."""
    text = part.strip()
    if text == EVERYONE:
        return [EncodedKey(text)]
    values: list[str] = [EncodedKey(text)] if _ENCODED_KEY.fullmatch(text) else []
    if pack_address(text.removesuffix("/64")):
        address = TrustedProxies().get_client_address({"client": (text, 0), "headers": ()})
        values += ip.of(text), address
    elif prefixed := _PREFIXED_VALUE.fullmatch(text):
        values += _interpret_prefixed_value(*prefixed.groups())
    values += [header_key.of(text) for header_key in header_keys]
    # A server may report a peer name that is not an address, such as "testclient".
    return [*values, user.of(text), text, part, ip.of(text)]


def _interpret_prefixed_value(prefix: str, whitespace: str, value: str) -> list[str]:
    match prefix.lower():
        case "ip":
            return [ip.of(value)]
        case "user":
            return [user.of(value)]
        case "key":
            return [value]
        case _:
            # In `Header-Name: value`, a user's key function may have returned the value unchanged.
            return [header(prefix).of(value), *([value] if whitespace else [])]
