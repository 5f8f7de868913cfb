"""Attaches rules to a limiter and a location, which fixes their names, keys and policies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ratelimit_asgi.algorithms import Algorithm
from ratelimit_asgi.core.check import Check, ResolvedRule, build_check
from ratelimit_asgi.keys.builtin import BuiltinKeyFunction
from ratelimit_asgi.stores.steps import Policy

from .names import assign_names
from .rule import Provider, Rule

get_policy = lru_cache(maxsize=4096)(Policy)
"""Returns the `Policy` for a limit, a name and a prefix."""


@dataclass(frozen=True, eq=False)
class BoundRule:
    """A `rule` under its `names`, with the key `prefix` of its limiter."""

    rule: Rule
    names: tuple[str, ...]
    """One for each constant limit, or one for all the limits that a function returns."""
    key_provider: Provider
    """The rule's key or, if it has none, the limiter's."""
    prefix: str
    allow_functions: Sequence[Provider]
    """The limiter's functions that exempt a client."""

    def get_key_function_if_constant(self) -> BuiltinKeyFunction | None:
        """Return the built-in key function, if the rule calls none of the user's functions."""
        rule, key = self.rule, self.key_provider
        providers = rule.limit_provider, rule.cost_provider, rule.when, *self.allow_functions
        is_constant = all(provider is None for provider in providers)
        return key if is_constant and isinstance(key, BuiltinKeyFunction) else None

    def resolve(self, limits: tuple[Algorithm, ...], cost: int) -> ResolvedRule:
        """Return the rule with the `limits` and `cost` that apply to a request."""
        rule, prefix = self.rule, self.prefix
        names = self.names if rule.limits else self.names * len(limits)
        policies = [get_policy(*pair, prefix) for pair in zip(limits, names, strict=True)]
        ban = get_policy(rule.ban, min(self.names), prefix) if rule.ban else None
        return ResolvedRule(tuple(policies), cost, rule.shadow, ban, rule.metered, rule.count_if)

    def list_policies(self) -> list[Policy]:
        """Return the policies that are known without a request: constant limits, and the ban."""
        resolved = self.resolve(self.rule.limits, self.rule.cost)
        return [*resolved.policies, *filter(None, [resolved.ban])]


def bind_rules(
    located_rules: Sequence[tuple[Rule, str]],
    default_key: Provider,
    prefix: str,
    used_names: Counter[str],
    allow_functions: Sequence[Provider] = (),
) -> list[BoundRule]:
    """Bind each rule at its location. `assign_names` describes `used_names`."""
    names = assign_names(located_rules, used_names)
    return [
        BoundRule(
            rule,
            names[index],
            default_key if rule.key_provider is None else rule.key_provider,
            prefix,
            allow_functions,
        )
        for index, (rule, _) in enumerate(located_rules)
    ]


type RuleValues = tuple[BoundRule, tuple[Algorithm, ...], int]
"""A rule, with its limits and its cost for one request."""


@lru_cache(maxsize=4096)
def get_check(*rule_values: RuleValues) -> Check:
    """Return the check for these rules. One bounded cache serves all, as clients can vary costs."""
    return build_check([rule.resolve(limits, cost) for rule, limits, cost in rule_values])
