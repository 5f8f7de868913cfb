"""Finds route limits that no client can exhaust, because a middleware limit refuses first."""

from ratelimit_asgi import keys
from ratelimit_asgi.algorithms import Algorithm
from ratelimit_asgi.keys.builtin import BuiltinKeyFunction
from ratelimit_asgi.rules.rule import Rule

from .inventory import AttachedRule, RouteEntry, RouteInventory


def find_unreachable_limits(
    inventory: RouteInventory, entry: RouteEntry, inner: AttachedRule
) -> dict[Algorithm, Algorithm]:
    """Map each provably unreachable limit of `inner`, a rule of `entry`, to the stricter limit."""
    if inner.is_middleware or not _charges_constant_cost(inner.rule):
        return {}
    # Every route with this rule name charges the same counter, so `outer` must cover them all.
    charging_entries = [entry, *_list_entries_with_name(inventory, inner.rule.name)]
    outer_limits = [
        (outer_limit, outer.rule.cost)
        for outer in entry.coverage
        if _counts_every_hit(outer, inner)
        and all(charging_entry.coverage.get(outer) for charging_entry in charging_entries)
        for outer_limit in outer.rule.limits
    ]
    unreachable = {}
    for limit in inner.rule.limits:
        for outer_limit, outer_cost in outer_limits:
            if limit.is_unreachable_behind(
                outer_limit, outer_cost=outer_cost, cost=inner.rule.cost
            ):
                unreachable[limit] = outer_limit
                break
    return unreachable


def _charges_constant_cost(rule: Rule) -> bool:
    return not rule.shadow and rule.cost_provider is None and rule.cost > 0


def _list_entries_with_name(inventory: RouteInventory, name: str | None) -> list[RouteEntry]:
    if name is None:
        return []
    return [
        entry
        for entry in inventory.entries
        if any(attached.rule.name == name for attached in entry.coverage)
    ]


def _counts_every_hit(outer: AttachedRule, inner: AttachedRule) -> bool:
    """Return whether all hits on one counter of `inner` first charge one counter of `outer`."""
    rule, enforcer = outer.rule, outer.enforcer
    is_conditional = rule.when is not None or rule.count_if is not None
    if not outer.is_middleware or is_conditional or not _charges_constant_cost(rule):
        return False
    # A client on the outer limiter's allow list bypasses only that limiter.
    if enforcer is not inner.enforcer and (enforcer.allowed_networks or enforcer.allow_functions):
        return False
    if isinstance(outer.key, BuiltinKeyFunction):
        return outer.key is keys.everyone or repr(outer.key) == repr(inner.key)
    return outer.key == inner.key
