"""Connection settings for a server, a Sentinel service or a cluster, usable on any event loop."""

import asyncio
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from redis.asyncio import Connection, ConnectionPool, Redis, RedisCluster, SSLConnection
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool

from ratelimit_asgi.errors import ConfigError

from .fanout import get_first_result

type Address = tuple[str, int]
"""A host and port."""

type Topology = Server | SentinelService | Cluster

# Settings that would retry, set their own timeouts, or tie a connection to the user's pool.
_IGNORED_SETTING_PREFIXES = (
    *("retry", "maint", "orig_", "oss_", "himport", "connection_", "health_check"),
    *("max_connections", "response_callbacks", "decode_responses", "timeout"),
)


@dataclass(frozen=True, repr=False)
class Server:
    """One server. `settings` are keyword arguments for redis-py's `connection_class`."""

    connection_class: type[AbstractConnection]
    settings: Mapping[str, object]

    def replace_address(self, address: Address) -> Server:
        """Return a server at `address`, with this server's other settings."""
        host, port = address
        return replace(self, settings={**self.settings, "host": host, "port": port})

    def create_connection(self) -> AbstractConnection:
        """Return a redis-py connection that is not yet connected."""
        return self.connection_class(**self.build_connection_settings())

    def build_connection_settings(self) -> dict[str, Any]:
        """Return `settings` without retries, timeouts or references to the user's pool."""
        settings = {
            name: value
            for name, value in self.settings.items()
            if not name.startswith(_IGNORED_SETTING_PREFIXES)
        }
        # Without `driver_info`, connecting takes one round trip fewer.
        return settings | dict.fromkeys(["socket_timeout", "socket_connect_timeout", "driver_info"])

    async def find_primary(self) -> Server:
        """Return this server, which is its own primary."""
        return self

    def format_database(self) -> str:
        """Return the database number as a suffix for logs, or "" for database 0."""
        return f" (database {number})" if (number := self.settings.get("db")) else ""

    def __str__(self) -> str:
        host, port = self.settings.get("host", "localhost"), self.settings.get("port", 6379)
        location = self.settings.get("path") or f"{host}:{port}"
        return f"Redis at {location}{self.format_database()}"


@dataclass(frozen=True, repr=False)
class SentinelService:
    """The service `name`, which the Sentinels of `manager` monitor."""

    manager: Sentinel
    name: str
    primary_template: Server
    """The primary's settings, apart from its address."""

    async def find_primary(self) -> Server:
        """Return the current primary, according to the first Sentinel that reports one."""
        address = await get_first_result(map(self._query_sentinel, self.manager.sentinels))
        return self.primary_template.replace_address(address)

    async def _query_sentinel(self, sentinel: Redis) -> Address:
        # The manager's own clients are bound to the event loop that used them first.
        server = _get_pool_server(sentinel.connection_pool)
        pool = ConnectionPool(
            connection_class=server.connection_class, **server.build_connection_settings()
        )
        manager = copy.copy(self.manager)
        manager.sentinels = [Redis(connection_pool=pool)]
        try:
            # Connect first, because the manager reports a wrong password as a missing primary.
            await pool.release(await pool.get_connection())  # type: ignore[no-untyped-call]
            address: Address = await manager.discover_master(self.name)
            return address
        finally:
            # This task is cancelled when another Sentinel replies first.
            await asyncio.shield(pool.disconnect())

    def __str__(self) -> str:
        return f"the Redis Sentinel service {self.name!r}{self.primary_template.format_database()}"


@dataclass(frozen=True, repr=False)
class Cluster:
    """A cluster, whose nodes are discovered from `seeds`."""

    seeds: list[Address]
    node_template: Server
    """Each node's settings, apart from its address."""
    remap_address: Callable[[Address], Address] | None = None
    """Translates the address that a node announces to the address to connect to."""
    discovered_nodes: list[Address] = field(default_factory=list)
    """The nodes in the latest slot map of any event loop, for when the seeds are unreachable."""

    def __str__(self) -> str:
        return f"the Redis Cluster at {', '.join(f'{host}:{port}' for host, port in self.seeds)}"


def get_topology(client: object) -> Topology:
    """Return the servers of a `redis.asyncio` client. Raise `ConfigError` for any other client."""
    match client:
        case Server() | SentinelService() | Cluster():
            return client
        case RedisCluster():
            # A client that reads from replicas has a hook that would make them accept our calls.
            settings = client.get_connection_kwargs() | {"redis_connect_func": None}
            node = Server(client.startup_nodes[0].connection_class, settings)
            seeds = [(seed.host, int(seed.port)) for seed in client.startup_nodes]
            return Cluster(seeds, node, client.nodes_manager.address_remap)
        case Redis(connection_pool=SentinelConnectionPool() as pool):
            uses_tls = issubclass(pool.connection_class, SSLConnection)
            primary = Server(SSLConnection if uses_tls else Connection, pool.connection_kwargs)
            return SentinelService(pool.sentinel_manager, pool.service_name, primary)
        case Redis():
            return _get_pool_server(client.connection_pool)
    raise ConfigError(
        "RedisStore needs a client from redis.asyncio, "
        f"got a {type(client).__module__}.{type(client).__name__}; "
        "or pass Limiter a URL such as 'redis://localhost:6379'"
    )


def _get_pool_server(pool: ConnectionPool) -> Server:
    return Server(pool.connection_class, pool.connection_kwargs)
