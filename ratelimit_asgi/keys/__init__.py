"""The built-in key functions, which select the client that a request is counted for.

One that finds no value falls back to the client's address. Each has a method `of` that returns
one client's key for a direct call: `keys.ip.of("192.0.2.1")`.
"""

from .builtin import AddressKey, EveryoneKey, HeaderKey, UserKey

__all__ = ["everyone", "header", "ip", "user", "user_or_ip"]

ip = AddressKey("ip")
"""The client's address; for IPv6, its /64 network."""

user = UserKey("user")
"""The authenticated `scope["user"]`."""

user_or_ip = user

everyone = EveryoneKey("everyone")
"""One counter that all clients share."""

header = HeaderKey
"""`header("X-API-Key")` is the value of that request header. Only its digest is stored."""
