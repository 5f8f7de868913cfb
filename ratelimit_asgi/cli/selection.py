"""Selects the policies that `inspect` and `reset` read, from `--rule` and `--limit`."""

from dataclasses import dataclass, field
from difflib import get_close_matches

from ratelimit_asgi.algorithms import Algorithm, Ban, build_probe_limits, parse_probe_limits
from ratelimit_asgi.asgi.enforcer import Enforcer
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.inspection.inventory import AttachedRule, RouteInventory
from ratelimit_asgi.rules.options import require_name
from ratelimit_asgi.stores import MemoryStore, Store
from ratelimit_asgi.stores.steps import Policy

from .loader import Target

# A ban's stored key does not include its duration, so this finds a ban of any duration.
_BAN_PROBE = Ban("1 second")


@dataclass(eq=False)
class Selection:
    """The selected `rules` of one limiter, and the `policies` to read in its store."""

    enforcer: Enforcer
    rules: list[AttachedRule]
    unknown_rule_error: str | None
    """The error to report if no counter is found. Set if `--rule` matches no rule or route."""
    policies: list[Policy] = field(default_factory=list)
    probes: set[Policy] = field(default_factory=set)
    """The policies whose amount is a placeholder for an unknown one."""

    @property
    def store(self) -> Store:
        """The limiter's primary store."""
        return self.enforcer.engine.get_store_handle().store

    @property
    def is_accessible(self) -> bool:
        """Whether this process can access the counters of the server's processes."""
        return not isinstance(self.store, MemoryStore)

    def build_policy(self, limit: Algorithm, name: str) -> Policy:
        """Return the policy for `limit` under `name` and the limiter's prefix."""
        return Policy(limit, name, self.enforcer.engine.get_prefix())

    def add_dynamic_policies(self, name: str, supplied_limits: list[Algorithm]) -> None:
        """Add `supplied_limits` and probes under `name`, whose limits are computed at run time."""
        policy_ids = {policy.id for policy in self.policies}
        for limit in [*supplied_limits, *build_probe_limits()]:
            policy = self.build_policy(limit, name)
            if policy.id not in policy_ids:
                policy_ids.add(policy.id)
                self.policies.append(policy)
                if limit not in supplied_limits:
                    self.probes.add(policy)


def select_policies(
    target: Target, rule_name: str | None, limit_text: str | None
) -> list[Selection]:
    """Return a selection for each limiter of `target` that has policies to read.

    `rule_name` and `limit_text` are the values of `--rule` and `--limit`, or `None` if omitted.
    """
    supplied_limits = [] if limit_text is None else parse_probe_limits(limit_text)
    if not target.enforcers:
        raise ConfigError("found no Limiter in the app; specify the limiter, as in 'main:limiter'")
    rules = all_rules = target.inventory.rules if target.inventory else []
    unknown_rule_error = None
    if rule_name is not None:
        rule_name = require_name(rule_name)
        rules = _find_rules(target.inventory, rule_name) if target.inventory else []
        if not rules:
            unknown_rule_error = _format_unknown_rule_error(rule_name, all_rules)
    elif not (rules or supplied_limits):
        raise ConfigError("found no rules; for a direct call, specify --rule or --limit")

    selections = []
    for enforcer in target.enforcers:
        enforcer_rules = [attached for attached in rules if attached.enforcer is enforcer]
        selection = Selection(enforcer, enforcer_rules, unknown_rule_error)
        _add_rule_policies(selection, supplied_limits)
        if rule_name is None:
            # The name of an unnamed direct call is the label of its limit.
            selection.policies += [
                selection.build_policy(limit, limit.label) for limit in supplied_limits
            ]
        elif not rules:
            selection.add_dynamic_policies(rule_name, supplied_limits)
            selection.policies.append(selection.build_policy(_BAN_PROBE, rule_name))
        if selection.policies:
            selections.append(selection)
    return selections


def _add_rule_policies(selection: Selection, supplied_limits: list[Algorithm]) -> None:
    bound_rules = [attached.bound for attached in selection.rules]
    selection.policies += [policy for bound in bound_rules for policy in bound.list_policies()]
    for name in {bound.names[0] for bound in bound_rules if bound.rule.limit_provider is not None}:
        selection.add_dynamic_policies(name, supplied_limits)


def _find_rules(inventory: RouteInventory, query: str) -> list[AttachedRule]:
    """Return the rules named `query` or, if there are none, those of the route `query`.

    An exact name takes precedence over one that differs in case or whitespace.
    """
    normalized_query = _normalize_name(query)
    return (
        [attached for attached in inventory.rules if query in attached.bound.names]
        or [
            attached
            for attached in inventory.rules
            if normalized_query in map(_normalize_name, attached.bound.names)
        ]
        or [
            attached
            for entry in inventory.entries
            for route_name in (entry.template, f"{entry.method} {entry.template}")
            if _normalize_name(route_name) == normalized_query
            for attached in entry.coverage
        ]
    )


def _normalize_name(name: str) -> str:
    return " ".join(name.lower().split())


def _format_unknown_rule_error(rule_name: str, rules: list[AttachedRule]) -> str:
    names = sorted({name for attached in rules for name in attached.bound.names})
    close_names = get_close_matches(rule_name, names, 1)
    suggestion = f" (did you mean {close_names[0]!r}?)" if close_names else ""
    return (
        f"no rule or limited route is named {rule_name!r}, and this client has no counter from a "
        f"direct call with that name{suggestion}"
    )
