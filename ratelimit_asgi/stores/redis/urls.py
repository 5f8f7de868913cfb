"""Parses Redis URLs, including the Cluster and Sentinel forms that redis-py lacks."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from redis import RedisError
from redis.asyncio import Connection
from redis.asyncio.connection import parse_url
from redis.asyncio.sentinel import Sentinel

from ratelimit_asgi.errors import ConfigError

from . import REDIS_SCHEME
from .topology import Address, Cluster, SentinelService, Server, Topology

_URL_AFTER_SCHEME = re.compile(r"(?:([^/?#]*)@)?([^/?#@]*)(/[^?#@]*)?(?:\?([^#]*))?")
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]*))(?::(?P<port>[0-9]{1,5}))?")


def parse_topology(url: str) -> Topology:
    """Return the servers that `url` specifies. A `ConfigError` never quotes the password."""
    try:
        return _parse_url(url)
    except ConfigError:
        raise
    except ValueError, TypeError, RedisError:
        # The original message may quote part of the password.
        raise ConfigError(
            "expected redis://[user:password@]host[:port][/database][?option=value], with options "
            "that redis-py supports and with any / ? or # in the password percent-encoded"
        ) from None


def _parse_url(url: str) -> Topology:
    scheme, _, rest = url.strip().partition("://")
    base_scheme, _, variant = (scheme := scheme.lower()).partition("+")
    if not REDIS_SCHEME.fullmatch(scheme):
        raise ConfigError("the URL must start with redis://, rediss://, valkey:// or unix://")
    # Parse strictly, or part of a password that contains / ? or # could be taken for the host.
    if not (match := _URL_AFTER_SCHEME.fullmatch(rest)):
        raise ValueError("invalid URL")
    credentials, hosts, path, query = match.groups("")
    parse_qsl(query.strip("&"), strict_parsing=True)
    user, _, password = [quote(unquote(part), safe="") for part in credentials.partition(":")]
    userinfo = f"{user}:{password}@"
    if scheme.endswith("unix"):
        if hosts or not path:
            raise ConfigError("the socket path must be absolute, as in unix:///run/redis.sock")
        return _create_server(parse_url(f"unix://{userinfo}{path}?{query}"))

    uses_tls = base_scheme in {"rediss", "valkeys"}
    default_port = 26379 if variant == "sentinel" else 6379
    addresses = [_parse_address(host, default_port) for host in hosts.split(",")]
    service, database = "", path.strip("/")
    if variant == "sentinel":
        service, _, database = database.partition("/")
        if not service:
            raise ConfigError("add the service name, as in redis+sentinel://host:26379/mymaster")
    if not re.fullmatch("[0-9]*", database):
        raise ValueError("invalid database number")
    settings = dict(parse_url(f"redis{'s' * uses_tls}://{userinfo}host/{database}?{query}"))

    if variant == "cluster":
        if settings.get("db"):
            raise ConfigError("a cluster has only database 0; remove the database number")
        return Cluster(addresses, _create_server(settings))
    if variant == "sentinel":
        login = {name: settings.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        tls = {name: value for name, value in settings.items() if name.startswith("ssl_")}
        manager = Sentinel(addresses, sentinel_kwargs={**login, **tls, "ssl": uses_tls})
        return SentinelService(manager, unquote(service), _create_server(settings))
    if len(addresses) > 1:
        raise ConfigError("for several hosts, use redis+cluster:// or redis+sentinel://")
    return _create_server(settings).replace_address(addresses[0])


def _parse_address(text: str, default_port: int) -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    if not (match and 0 < (port := int(match["port"] or default_port)) < 2**16):
        raise ValueError("invalid host or port")
    return match["ipv6"] or match["host"] or "localhost", port


def _create_server(settings: Mapping[str, Any]) -> Server:
    server = Server(settings.get("connection_class", Connection), settings)
    server.create_connection()  # An unknown option raises here, not at the first request.
    return server
