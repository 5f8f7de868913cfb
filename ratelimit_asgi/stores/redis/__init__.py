"""A store in Redis or Valkey. redis-py is not imported until a `RedisStore` is created."""

import asyncio
import re
import weakref
from asyncio import AbstractEventLoop, get_running_loop
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Self, cast

from ratelimit_asgi._support.validation import require_extra
from ratelimit_asgi.algorithms import Outcome
from ratelimit_asgi.stores.base import Runner, Store
from ratelimit_asgi.stores.steps import Keys, Step

from .script import Script
lazy from .batcher import Batcher
lazy from .cluster import ClusterRouter
lazy from .topology import Cluster, Topology, get_topology
lazy from .urls import parse_topology

if TYPE_CHECKING:
    from redis.asyncio import Redis, RedisCluster

REDIS_SCHEME = re.compile(r"(redis|valkey)s?(\+cluster|\+sentinel)?|(redis\+|valkey\+)?unix")

_DEFAULT_TIMEOUT = 0.25
# No request waits for a snapshot, so a longer timeout adds no latency.
_SNAPSHOT_TIMEOUT = 1.0
_POST_SCRIPT = """
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('PEXPIRE', KEYS[1], ARGV[3])
"""

type _Router = Batcher | ClusterRouter
type _RoutersByTimeout = defaultdict[float, dict[AbstractEventLoop, _Router]]


class RedisStore(Store):
    """Keeps counters on the servers of `client`, from `redis.asyncio` (plain, Sentinel or Cluster).

    Only the client's settings are used. The store opens its own connections, one per event loop
    and server, because a client that retries would charge a request twice.
    """

    def __init__(self, client: Redis | RedisCluster | Topology) -> None:
        require_extra("redis", "redis", "hiredis")
        self._topology = topology = get_topology(client)
        # This resolves the lazy imports, so that they do not use up a request's timeout.
        self._create_router: Callable[[float], _Router] = (
            partial(ClusterRouter, topology, Script())
            if isinstance(topology, Cluster)
            else partial(Batcher, topology, Script())
        )
        self._routers: _RoutersByTimeout = defaultdict(dict)
        weakref.finalize(self, _close_routers, self._routers).atexit = False

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Return a store for the server, Sentinel service or cluster that `url` specifies."""
        require_extra("redis", "redis", "hiredis")
        return cls(parse_topology(url))

    def run(
        self, steps: tuple[Step, ...], keys: Keys, now: int | None
    ) -> asyncio.Future[list[Outcome]]:
        return self._get_router(_DEFAULT_TIMEOUT).run(steps, keys, now)

    def create_runner(self, timeout: float) -> Runner:
        routers = self._routers[timeout]

        def run(
            steps: tuple[Step, ...], keys: Keys, now: int | None
        ) -> asyncio.Future[list[Outcome]]:
            router = routers.get(get_running_loop()) or self._get_router(timeout)
            return router.run(steps, keys, now)

        return run

    async def post(self, namespace: str, worker_id: str, snapshot: str, ttl: float) -> None:
        await self._get_router(_SNAPSHOT_TIMEOUT).execute_command(
            namespace, "EVAL", _POST_SCRIPT, 1, namespace, worker_id, snapshot, int(ttl * 1000)
        )

    async def read(self, namespace: str) -> list[str]:
        router = self._get_router(_SNAPSHOT_TIMEOUT)
        snapshots = cast(list[bytes], await router.execute_command(namespace, "HVALS", namespace))
        return [snapshot.decode() for snapshot in snapshots]

    def __str__(self) -> str:
        return str(self._topology)

    def _get_router(self, timeout: float) -> _Router:
        """Return the running event loop's router for `timeout` seconds, creating it if needed."""
        loop, routers = get_running_loop(), self._routers[timeout]
        if loop not in routers:
            self._discard_closed_loops()
            routers[loop] = self._create_router(timeout)
        return routers[loop]

    def _discard_closed_loops(self) -> None:
        # Iterates over copies, because other threads may add routers.
        for routers in [*self._routers.values()]:
            for loop in [*routers]:
                if loop.is_closed():
                    routers.pop(loop, None)


def _close_routers(routers_by_timeout: _RoutersByTimeout) -> None:
    for routers in routers_by_timeout.values():
        for loop, router in routers.items():
            with suppress(RuntimeError):  # A closed event loop has closed its connections.
                loop.call_soon_threadsafe(router.close)
