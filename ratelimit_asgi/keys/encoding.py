"""Converts a user's key value to the text under which a store keeps its counters."""

from ipaddress import IPv4Address, IPv6Address
from numbers import Number
from uuid import UUID

from starlette.datastructures import UploadFile

from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.stores.steps import EVERYONE, compute_digest, escape_text

from .builtin import EncodedKey, EveryoneKey
from .proxies import TrustedProxies

_MAX_TUPLE_LENGTH = 200
_MAX_TUPLE_DEPTH = 16


def encode_key(value: object, proxies: TrustedProxies, depth: int = 0) -> str:
    """Return the stored form of `value`, from a key function or a direct call.

    A built-in key within it is read again with `proxies`. `depth` counts the enclosing tuples.
    """
    if type(value) is str:
        return f"key:{escape_text(value)}"
    match value:
        case EncodedKey(origin=(key_function, scope)):
            return key_function.read_key(scope, proxies)
        case EncodedKey():
            return str(value)
        case UploadFile():  # A client can send any form field as a file.
            return encode_key(value.filename or "", proxies)
        case EveryoneKey():
            return EVERYONE
        case str():
            return encode_key(str.__str__(value), proxies)
        case float() if value.is_integer():
            return encode_key(int(value), proxies)
        case Number() | UUID() | IPv4Address() | IPv6Address():
            return encode_key(str(value), proxies)
        case dict():  # A client can send any JSON value in a body.
            return encode_key(list(value.items()), proxies, depth)
        case tuple() | list():
            items = value if depth < _MAX_TUPLE_DEPTH else ()
            text = ",".join(
                ["" if item is None else encode_key(item, proxies, depth + 1) for item in items]
            )
            if len(text) > _MAX_TUPLE_LENGTH:
                text = f"{text[: _MAX_TUPLE_LENGTH // 2]}#{compute_digest(text.encode())}"
            return f"({text})"
    if value is None:
        advice = "give the client to count"
    else:
        advice = "call it with the connection" if callable(value) else "use its id"
    raise ConfigError(
        "a key must be a string, a number, a UUID or a tuple of them, "
        f"not a {type(value).__name__}; {advice}"
    )
