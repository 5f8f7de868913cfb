"""Finds a request's client address behind trusted proxies."""

from collections.abc import Iterable
from ipaddress import ip_address
from socket import AF_INET, inet_pton

from starlette.types import Scope

from ratelimit_asgi._support.cache import BoundedCache
from ratelimit_asgi._support.logger import logger
from ratelimit_asgi._support.validation import ensure_list
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.stores.steps import escape_text

from .addresses import NetworkSet, encode_address, pack_address

_FORWARDED_FOR = b"x-forwarded-for"
_MAX_HOP_COUNT = 32
_MAX_CACHED_PEER_COUNT = 10_000
_UNKNOWN_PEER = "unknown"
_PRIVATE_NETWORKS = NetworkSet(
    ["10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 127.0.0.0/8", "::1 fc00::/7 fe80::/10"],
    "private networks",
)
_PUBLIC_FIRST_BYTES = frozenset(range(256)) - {10, 100, 127, 172, 192}


class TrustedProxies:
    """The proxies in front of the app. `trusted` is their networks, or their number.

    If `warn` is true and none is trusted, the first request from a proxy logs a warning.
    """

    def __init__(self, trusted: int | str | Iterable[object] = (), *, warn: bool = True) -> None:
        if isinstance(trusted, str) and trusted.strip().isdecimal():
            trusted = int(trusted)
        if trusted is True or (isinstance(trusted, int) and not 0 <= trusted <= _MAX_HOP_COUNT):
            raise ConfigError(
                "trusted_proxies must be the proxies' networks, or how many proxies are in front "
                f"of the app (at most {_MAX_HOP_COUNT}), got {trusted!r}"
            )
        self._hop_count = trusted if isinstance(trusted, int) else 0
        self._networks = NetworkSet(
            () if isinstance(trusted, int) else ensure_list(trusted), "trusted_proxies"
        )
        self._trusts_any = bool(self._hop_count or self._networks)
        self._should_warn = warn and not self._trusts_any
        self._keys_by_peer = BoundedCache[str, str](_MAX_CACHED_PEER_COUNT)

    def get_client_host(self, scope: Scope) -> str:
        """Return the client's host, as the server or the outermost trusted proxy wrote it."""
        client = scope.get("client")
        peer: str = (client and client[0]) or _UNKNOWN_PEER
        if self._trusts_any:
            return self._get_forwarded_host(scope, peer)
        if self._should_warn:
            for name, value in scope["headers"]:
                if name == _FORWARDED_FOR:
                    self._warn_if_proxy(peer, value)
        return peer

    def get_client_key(self, scope: Scope) -> str:
        """Return the stored key of the client's address."""
        try:
            peer: str = scope["client"][0]
            if key := self._keys_by_peer.get(peer):
                return key
            # Most peers have a public IPv4 address, so they are not a proxy to warn about.
            if not self._trusts_any and inet_pton(AF_INET, peer)[0] in _PUBLIC_FIRST_BYTES:
                return self._keys_by_peer.put(peer, "ip:" + peer)
        except LookupError, TypeError, OSError, ValueError:
            pass  # There is no peer, or it is not an IPv4 address in canonical form.
        return encode_address(self.get_client_host(scope))

    def get_client_address(self, scope: Scope) -> str:
        """Return the client's address in canonical form, or its host if that is no address."""
        host = self.get_client_host(scope)
        packed = pack_address(host)
        return host if packed is None else str(ip_address(packed))

    def _get_forwarded_host(self, scope: Scope, peer: str) -> str:
        # A peer with no address is on a Unix socket, and so on this host.
        if not (self._hop_count or peer == _UNKNOWN_PEER or pack_address(peer) in self._networks):
            return peer
        values = [value for name, value in scope["headers"] if name == _FORWARDED_FOR]
        client = peer
        for hop in _parse_hops(b",".join(values))[max(self._hop_count - 1, 0) :]:
            if (packed := pack_address(hop)) is None:
                break
            client = hop
            if self._hop_count or packed not in self._networks:
                break
        return client

    def _warn_if_proxy(self, peer: str, forwarded_for: bytes) -> None:
        packed = pack_address(peer)
        # If the header contains the peer, the server has already applied it.
        if peer == _UNKNOWN_PEER or (
            packed in _PRIVATE_NETWORKS
            and packed not in map(pack_address, _parse_hops(forwarded_for))
        ):
            self._should_warn = False
            logger.warning(
                "Requests arrive through a proxy at %s, but no proxy is trusted, so all its "
                "clients share one counter. Give its network, as in "
                'Limiter(trusted_proxies=["10.0.0.0/8"]), or the number of proxies.',
                escape_text(peer) if packed is None else ip_address(packed),
            )


def _parse_hops(forwarded_for: bytes) -> list[str]:
    """Return the entries of an `X-Forwarded-For` value, the nearest first."""
    entries = forwarded_for.decode("latin-1").rsplit(",", _MAX_HOP_COUNT)
    return [hop for entry in entries[: -_MAX_HOP_COUNT - 1 : -1] if (hop := entry.strip())]
