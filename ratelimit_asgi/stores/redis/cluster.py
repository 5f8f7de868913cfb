"""Routes each check to the cluster nodes that hold its keys."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import cast

from redis.crc import key_slot
from redis.exceptions import MovedError, TryAgainError

from ratelimit_asgi.algorithms import Outcome
from ratelimit_asgi.errors import CheckExecutionError, StoreError
from ratelimit_asgi.stores.steps import EVERYONE, Keys, Step, StepMode, is_refused

from .batcher import Batcher, RedirectError
from .fanout import discard_exception, get_first_result
from .script import Script
from .topology import Address, Cluster

_MAX_REDIRECT_COUNT = 5

type _SlotRange = tuple[int, int, *tuple[tuple[bytes | None, int, *tuple[object, ...]], ...]]
"""A row of CLUSTER SLOTS: first slot, last slot, then each node's host and port, primary first."""


def _get_slot(key: str) -> int:
    return key_slot(key.encode())


class ClusterRouter:
    """Runs one event loop's checks on `cluster`, with a `timeout` in seconds for each reply."""

    def __init__(self, cluster: Cluster, script: Script, timeout: float) -> None:
        self._cluster = cluster
        self._script = script
        self._timeout = timeout
        self._batchers: dict[Address, Batcher] = {}
        self._primary_by_slot: dict[int, Address] = {}
        self._refresh_task: asyncio.Task[None] | None = None

    def run(
        self, steps: tuple[Step, ...], keys: Keys, now: int | None
    ) -> asyncio.Future[list[Outcome]]:
        """Start one check, and return a future for its outcomes. See `Store.run`."""
        return asyncio.create_task(self._run_check(steps, keys, now), eager_start=True)

    async def execute_command(self, key: str, *command: str | int) -> object:
        """Send `command` to the node that holds the Redis key `key`, and return the reply."""
        return await self._route_request(
            key, lambda batcher, asking: batcher.execute_command(key, *command, asking=asking)
        )

    def close(self) -> None:
        """Close the connection to every node."""
        for batcher in self._batchers.values():
            batcher.close()

    async def _run_check(
        self, steps: tuple[Step, ...], keys: Keys, now: int | None
    ) -> list[Outcome]:
        if len(set(keys)) > 1:
            return await self._run_in_groups(steps, keys, now, groups=keys)
        try:
            return await self._route_request(
                keys[0], lambda batcher, asking: batcher.run(steps, keys, now, asking)
            )
        except RedirectError as redirect:
            policy_ids = [step.policy.id for step in steps]
            if isinstance(redirect.reply, TryAgainError) and len(set(policy_ids)) > 1:
                # The slot is migrating, and the check has keys on both nodes.
                return await self._run_in_groups(steps, keys, now, groups=policy_ids)
            raise

    async def _run_in_groups(
        self, steps: tuple[Step, ...], keys: Keys, now: int | None, groups: Sequence[str]
    ) -> list[Outcome]:
        """Run a check as one call per group, and refund the earlier groups if a later one refuses.

        `groups` has the name of each step's group.
        """
        outcomes: dict[int, Outcome] = {}
        refundable_indexes: list[int] = []
        refused = False
        # The shared key runs last, so a client that its own limit refuses never charges it.
        for group in sorted(dict.fromkeys(groups), key=lambda name: name == EVERYONE):
            indexes = [index for index, name in enumerate(groups) if name == group]
            group_steps = tuple(steps[index] for index in indexes)
            if refused:
                group_steps = tuple(
                    Step(step.policy, step.cost, StepMode.PEEK) for step in group_steps
                )
            group_keys = [keys[index] for index in indexes]
            group_outcomes = await self._run_check(group_steps, group_keys, now)
            outcomes.update(zip(indexes, group_outcomes, strict=True))
            refused = refused or is_refused(group_steps, group_outcomes)
            if not refused:
                refundable_indexes += [
                    index
                    for index in indexes
                    if steps[index].mode is not StepMode.FORCE
                    and steps[index].was_charged(outcomes[index])
                ]
        if refused:
            for index in refundable_indexes:
                refund = steps[index].build_adjustment("refund", outcomes[index])
                [outcome] = await self._run_check((refund,), [keys[index]], now)
                _, remaining, refill, expires, receipt, delay = outcome
                outcomes[index] = 0, remaining, refill, expires, receipt, delay
        return [outcomes[index] for index in range(len(steps))]

    async def _route_request[T](self, key: str, send: Callable[[Batcher, bool], Awaitable[T]]) -> T:
        """Call `send(batcher, asking)` for the node that serves `key`, following redirects."""
        slot = _get_slot(key)
        if slot not in self._primary_by_slot:
            await self._refresh_slots()
        address = self._primary_by_slot.get(slot)
        if address is None:
            raise StoreError(f"no node of the cluster serves slot {slot}")
        asking, redirect_count = False, 0
        while True:
            try:
                return await send(self._get_batcher(address), asking)
            except RedirectError as redirect:
                reply = redirect.reply
                redirect_count += 1
                if redirect_count > _MAX_REDIRECT_COUNT:
                    raise
                if isinstance(reply, TryAgainError):
                    if asking:
                        raise
                    asking = True  # This sends the check alone, without other checks' keys.
                    continue
                address = self._resolve_address(reply.host, reply.port, address)
                asking = not isinstance(reply, MovedError)
                if not asking:
                    self._primary_by_slot[slot] = address
            except CheckExecutionError:
                raise
            except StoreError:
                self._primary_by_slot.clear()  # A replica may have been promoted.
                raise

    async def _refresh_slots(self) -> None:
        """Reload the slot map. Concurrent callers share one query."""
        if self._refresh_task is None or self._refresh_task.done():
            self._refresh_task = asyncio.create_task(self._load_slots())
            self._refresh_task.add_done_callback(discard_exception)
        await asyncio.shield(self._refresh_task)

    async def _load_slots(self) -> None:
        queries = map(self._query_slots, {*self._cluster.seeds, *self._cluster.discovered_nodes})
        self._primary_by_slot, self._cluster.discovered_nodes[:] = await get_first_result(queries)

    async def _query_slots(self, address: Address) -> tuple[dict[int, Address], set[Address]]:
        """Return each slot's primary, and all nodes, according to the node at `address`."""
        primary_by_slot: dict[int, Address] = {}
        all_nodes: set[Address] = set()
        reply = await self._get_batcher(address).execute_command("", "CLUSTER", "SLOTS")
        for first_slot, last_slot, *nodes in cast(list[_SlotRange], reply):
            primary, *replicas = [
                self._resolve_address((host or b"").decode(), port, address)
                for host, port, *_ in nodes
            ]
            primary_by_slot |= dict.fromkeys(range(first_slot, last_slot + 1), primary)
            all_nodes.update([primary, *replicas])
        if not primary_by_slot:
            host, port = address
            raise StoreError(f"the cluster node at {host}:{port} reports no assigned slots")
        return primary_by_slot, all_nodes

    def _resolve_address(self, host: str, port: int, reported_by: Address) -> Address:
        """Return the address to connect to for a node that the node at `reported_by` named."""
        if not host:  # An empty host means the host of the reporting node.
            reporter_host, _ = reported_by
            return reporter_host, port
        remap_address = self._cluster.remap_address
        return remap_address((host, port)) if remap_address else (host, port)

    def _get_batcher(self, address: Address) -> Batcher:
        if address not in self._batchers:
            server = self._cluster.node_template.replace_address(address)
            self._batchers[address] = Batcher(server, self._script, self._timeout, _get_slot)
        return self._batchers[address]
