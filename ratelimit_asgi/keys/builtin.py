"""The classes of the built-in key functions."""

import re
from ipaddress import IPv4Address, IPv6Address

from starlette.requests import HTTPConnection
from starlette.types import Scope

from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.stores.steps import EVERYONE, compute_digest, escape_text

from .addresses import encode_address
from .proxies import TrustedProxies

PROXIES_KEY = "ratelimit_asgi.proxies"
"""The scope key of the `TrustedProxies`, set so that a user's function can call a built-in key."""

_NO_PROXIES = TrustedProxies(warn=False)


class EncodedKey(str):
    """A key in its stored form, from a built-in key function. It is not encoded again."""

    origin: tuple[BuiltinKeyFunction, Scope] | None = None
    """The function and request that produced it, so that a limiter can apply its own proxies."""


class BuiltinKeyFunction:
    """A key function that needs only the ASGI scope. `name` is part of default rule names."""

    def __init__(self, name: str) -> None:
        self.__qualname__ = name

    def read_key(self, scope: Scope, proxies: TrustedProxies) -> str:
        """Return the stored key for the request `scope`, which arrived through `proxies`."""
        raise NotImplementedError  # `isinstance` on an abstract base class is slow.

    def __call__(self, connection: HTTPConnection) -> EncodedKey:
        scope = connection.scope
        key = EncodedKey(self.read_key(scope, scope.get(PROXIES_KEY, _NO_PROXIES)))
        key.origin = self, scope
        return key

    def __repr__(self) -> str:
        return f"keys.{self.__qualname__}"


class AddressKey(BuiltinKeyFunction):
    """Counts by client address."""

    def read_key(self, scope: Scope, proxies: TrustedProxies) -> str:
        return proxies.get_client_key(scope)

    def of(self, address: str | IPv4Address | IPv6Address) -> EncodedKey:
        """Return the key of the client at `address`."""
        return EncodedKey(encode_address(str(address).strip().removesuffix("/64")))


class UserKey(BuiltinKeyFunction):
    """Counts by authenticated user, or else by client address."""

    def read_key(self, scope: Scope, proxies: TrustedProxies) -> str:
        if "user" in scope and getattr(user := scope["user"], "is_authenticated", False):
            for attribute in ("identity", "id", "pk", "username", "display_name"):
                try:
                    identity = getattr(user, attribute)
                except AttributeError, NotImplementedError:
                    continue
                if identity is not None and identity != "":
                    return _encode_user(identity)
        return proxies.get_client_key(scope)

    def of(self, identity: object) -> EncodedKey:
        """Return the key of the user with `identity`."""
        return EncodedKey(_encode_user(identity))


class HeaderKey(BuiltinKeyFunction):
    """Counts by the value of the request header `name`, or else by client address."""

    def __init__(self, name: str) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"\s*[\w.-]{1,64}\s*", name, re.ASCII)):
            raise ConfigError(f"{name!r} is not a header name; write one such as 'X-API-Key'")
        self._name = name.strip().lower()
        self._raw_name = self._name.encode()
        super().__init__(f"header({self._name!r})")

    def read_key(self, scope: Scope, proxies: TrustedProxies) -> str:
        for name, value in scope["headers"]:
            if name == self._raw_name:
                if value := value.strip():
                    return self._encode_value(value)
                break
        return proxies.get_client_key(scope)

    def of(self, value: object) -> EncodedKey:
        """Return the key of a client that sends `value` in this header."""
        if not isinstance(value, bytes):
            text = str(value)
            # Starlette decodes header values as Latin-1.
            encoding = "latin-1" if max(text, default="") <= "\xff" else "utf-8"
            value = text.encode(encoding, "replace")
        return EncodedKey(self._encode_value(value.strip()))

    def _encode_value(self, value: bytes) -> str:
        return f"{self._name}:#{compute_digest(value)}"


class EveryoneKey(BuiltinKeyFunction):
    """Counts all clients together."""

    def read_key(self, scope: Scope, proxies: TrustedProxies) -> str:
        return EVERYONE

    def of(self) -> EncodedKey:
        """Return the key that all clients share."""
        return EncodedKey(EVERYONE)


def _encode_user(identity: object) -> str:
    return f"user:{escape_text(str(identity))}"
