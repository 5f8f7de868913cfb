"""Parses IP addresses and networks."""

from bisect import bisect_right
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.stores.steps import escape_text

# The prefixes with which a dual-stack socket and a NAT64 gateway embed an IPv4 address.
_IPV4_EMBEDDING_PREFIXES = bytes(10) + b"\xff\xff", b"\x00\x64\xff\x9b" + bytes(8)


def pack_address(host: str) -> bytes | None:
    """Return the 4 or 16 bytes of `host` without its port or zone, or `None` if it is invalid."""
    # `ipaddress` would take ten times as long.
    try:
        if host.count(":") < 2:
            return inet_pton(AF_INET, host.partition(":")[0])
        packed = inet_pton(AF_INET6, host.lstrip("[").partition("]")[0].partition("%")[0])
    except OSError, ValueError:
        return None
    return packed[12:] if packed.startswith(_IPV4_EMBEDDING_PREFIXES) else packed


def encode_address(host: str) -> str:
    """Return the stored key of the client at `host`, which need not be a valid address."""
    packed = pack_address(host)
    if packed is None:
        return f"ip:{escape_text(host)}"
    if len(packed) == 16:
        # One subscriber can use any address in a /64 network.
        return f"ip:{inet_ntop(AF_INET6, packed[:8] + bytes(8))}/64"
    return f"ip:{inet_ntop(AF_INET, packed) if ':' in host else host}"


class NetworkSet:
    """A set of packed addresses, from the `networks` that the user gave for `option`.

    Each item is a network, an address, or several separated by commas or spaces.
    """

    def __init__(self, networks: Iterable[object], option: str) -> None:
        texts = [text for item in networks for text in str(item).replace(",", " ").split()]
        parsed = [_parse_network(text, option) for text in texts]
        merged: list[IPv4Network | IPv6Network] = [
            *collapse_addresses(network for network in parsed if isinstance(network, IPv4Network)),
            *collapse_addresses(network for network in parsed if isinstance(network, IPv6Network)),
        ]
        # The length comes first, so that IPv4 and IPv6 ranges do not interleave.
        self._starts = [(len(network[0].packed), network[0].packed) for network in merged]
        self._ends = [(len(network[-1].packed), network[-1].packed) for network in merged]

    def __bool__(self) -> bool:
        return bool(self._starts)

    def __contains__(self, packed: bytes | None) -> bool:
        if packed is None:
            return False
        address = len(packed), packed
        index = bisect_right(self._starts, address) - 1
        return index >= 0 and address <= self._ends[index]


def _parse_network(text: str, option: str) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise ConfigError(
            f"{text!r} in {option} is not an address or a network; write one such as "
            "'192.0.2.7', '10.0.0.0/8' or '2001:db8::/32'"
        ) from None
    if isinstance(network, IPv6Network) and (ipv4_address := network[0].ipv4_mapped):
        return IPv4Network((ipv4_address, network.prefixlen - 96))
    return network
