"""Finds a client's usage of the limits that the app declares or that any worker applied."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

from ratelimit_asgi.core.decision import Usage
from ratelimit_asgi.core.engine import Engine
from ratelimit_asgi.inspection.inventory import AttachedRule
from ratelimit_asgi.stores.steps import Policy

from .history import History
from .limit_ids import find_limit
from .statistics import format_key

type _PoliciesById = dict[str, list[Policy]]


class UsageRow(TypedDict):
    """A client's usage of one limit. The times are in seconds, as in `Decision`."""

    rule: str
    limit: str
    is_shadow: bool
    is_ban: bool
    holds_slot: bool
    capacity: int
    remaining: int
    retry_after: float | None
    reset_after: float


class ClientUsage(TypedDict):
    """The usage of one stored `key`, which the page shows as `label`."""

    key: str
    label: str
    usages: list[UsageRow]


async def find_usages(
    keys: Iterable[str], engine: Engine, history: History, rules: Iterable[AttachedRule]
) -> list[Usage]:
    """Return the counters in use by `keys`, under the limits of `rules` and those in `history`."""
    prefix, snapshots = engine.get_prefix(), history.snapshots.values()
    declared = _group_by_id(policy for rule in rules for policy in rule.bound.list_policies())
    applied_limits = {limit for snapshot in snapshots for limit in snapshot.limits}
    applied = _restore_policies(applied_limits, prefix)
    usages: list[Usage] = []
    for key in keys:
        # Limits that depend on a plan share a policy ID. The latest refusal shows which applies.
        refusing: _PoliciesById = {}
        for snapshot in snapshots:
            records = [record for record in snapshot.refusals if record.key == key]
            limits = [(record.rule, record.limit_id) for record in records]
            refusing |= _restore_policies(limits, prefix)
        groups = (applied | refusing | declared).values()
        usages += await engine.read_usage([policy for group in groups for policy in group], [key])
    return [usage for usage in usages if usage.in_use]


def describe_clients(usages: Iterable[Usage], rules: Iterable[AttachedRule]) -> list[ClientUsage]:
    """Return `usages` grouped by key, with the exhausted limits first."""
    shadow_names = {name for rule in rules if rule.rule.shadow for name in rule.bound.names}
    rows_by_key: defaultdict[str, list[UsageRow]] = defaultdict(list)
    for usage in sorted(usages, key=lambda usage: (usage.decision.allowed, usage.policy.name)):
        policy, decision = usage.policy, usage.decision
        rows_by_key[decision.key].append(
            UsageRow(
                rule=policy.name,
                limit=str(policy.limit),
                is_shadow=policy.name in shadow_names,
                is_ban=policy.limit.is_ban,
                holds_slot=policy.limit.holds_slot,
                capacity=decision.limit,
                remaining=decision.remaining,
                retry_after=decision.retry_after,
                reset_after=decision.reset_after,
            )
        )
    return [
        ClientUsage(key=key, label=format_key(key), usages=rows)
        for key, rows in rows_by_key.items()
    ]


def _restore_policies(limits: Iterable[tuple[str, str]], prefix: str) -> _PoliciesById:
    """Return the policies of the (rule name, limit ID) pairs that this process can restore."""
    return _group_by_id(
        Policy(limit, name, prefix)
        for name, limit_id in sorted(limits)
        if (limit := find_limit(limit_id))
    )


def _group_by_id(policies: Iterable[Policy]) -> _PoliciesById:
    groups: _PoliciesById = defaultdict(list)
    for policy in policies:
        groups[policy.id].append(policy)
    return groups
