"""Creates a store from its URL."""

import re
from pathlib import Path
from urllib.parse import unquote

from ratelimit_asgi.errors import ConfigError

from .base import Store
from .memory import MemoryStore
from .redis import REDIS_SCHEME, RedisStore
from .shared import SharedStore

_MAX_REDACTED_LENGTH = 200


def open_store(url: str) -> Store:
    """Return the store that `url` specifies, without connecting. Raise `ConfigError` if invalid."""
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower()
    try:
        if separator and REDIS_SCHEME.fullmatch(scheme):
            return RedisStore.from_url(url)
        if scheme == "memory" and not rest:
            return MemoryStore()
        if scheme == "shared":
            if "\0" in (directory := unquote(rest)) or not Path(directory).is_absolute():
                raise ConfigError(
                    "the directory path must be absolute, as in shared:///var/lib/my-app/limits"
                )
            return SharedStore(directory)
        raise ConfigError(
            "the URL must start with redis://, rediss://, valkey://, unix://, redis+cluster://, "
            "redis+sentinel://, shared:// or memory://"
        )
    except ConfigError as error:
        raise ConfigError(f"cannot use the store {redact_url(url)!r}: {error}") from None


def redact_url(url: str) -> str:
    """Return `url` with its credentials and options replaced by ***, even if it is malformed."""
    scheme, rest = re.split(r"(?:(?<=://)|$)", url.strip(), maxsplit=1)
    if not re.fullmatch(r"[\w+.-]*://", scheme):
        scheme, rest = "", url.strip()
    credentials, at_sign, location = rest.rpartition("@")
    if re.search("[?=]", credentials):  # The @ may be part of a password in the query string.
        return f"{scheme}***"
    location = re.sub(r"(?s)([?#=\s]).*", r"\1***", location)
    if not at_sign:  # An invalid port may be the password of a URL that lacks its host.
        location = re.sub(r"(?s):(?![0-9]{1,5}(?:[/,?]|$))(?![0-9a-f:]*\]).*", ":***", location)
    return f"{scheme}{'***@' if at_sign else ''}{location}"[:_MAX_REDACTED_LENGTH]
