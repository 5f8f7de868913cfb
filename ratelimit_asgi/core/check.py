"""The steps that a store decides atomically, prepared once for any number of clients."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ratelimit_asgi.stores.steps import Policy, Step, StepMode


class ResolvedRule(NamedTuple):
    """A rule after its functions have been evaluated for a request."""

    policies: tuple[Policy, ...]
    cost: int = 1
    shadow: bool = False
    ban: Policy | None = None
    metered: bool = False
    """Whether the rule sets a cost, which may be settled afterwards."""
    count_if: Callable[[int], object] | None = None


class StoreTarget(Enum):
    """Where a check may run. An adjustment must run where the original charge was recorded."""

    ANY = auto()
    """On the primary store or, during an outage, on the fallback store."""
    PRIMARY = auto()
    FALLBACK = auto()


class Check:
    """`steps` that are decided in one store call, on the store that `target` selects."""

    __slots__ = (
        "bans",
        "enforced_indexes",
        "has_single_limit",
        "is_refundable",
        "rule_indexes",
        "rules",
        "slot_indexes",
        "steps",
        "target",
    )

    def __init__(self, steps: Sequence[Step], target: StoreTarget = StoreTarget.ANY) -> None:
        self.steps = tuple(steps)
        self.target = target
        self.rules: Sequence[ResolvedRule] = ()
        """The rule of each step. This and the other fields are set by `build_check`."""
        self.rule_indexes: Sequence[int] = ()
        """For each step, the index of its rule in the argument of `build_check`."""
        self.enforced_indexes: Sequence[int] = ()
        """The steps that are charged and can refuse. These appear in response headers."""
        self.has_single_limit = False
        """Whether the first step is the only enforced one."""
        self.slot_indexes: Sequence[int] = ()
        """The steps that take a concurrency slot."""
        self.bans: Mapping[int, range] = _NO_BANS
        """Maps the index of each ban step to the indexes of the steps that trigger the ban."""
        self.is_refundable = False
        """Whether an admitted check may be refunded, settled or released later."""


_NO_BANS: Mapping[int, range] = frozendict()


def build_check(rules: Sequence[ResolvedRule]) -> Check:
    """Return the check that charges all of `rules` or none of them."""
    steps: list[Step] = []
    rule_indexes: list[int] = []
    bans: dict[int, range] = {}
    for rule_index in _get_write_order(rules):
        rule, first_index = rules[rule_index], len(steps)
        mode = StepMode.SHADOW if rule.shadow else StepMode.CHARGE
        for policy in rule.policies:
            steps.append(Step(policy, 1 if policy.limit.holds_slot else rule.cost, mode))
        if rule.ban and not rule.shadow:
            bans[len(steps)] = range(first_index, len(steps))
            steps.append(Step(rule.ban, mode=StepMode.PEEK))
        rule_indexes += [rule_index] * (len(steps) - first_index)

    check = Check(steps)
    check.rules = [rules[rule_index] for rule_index in rule_indexes]
    check.rule_indexes, check.bans = rule_indexes, bans
    check.enforced_indexes = [
        index for index, step in enumerate(steps) if step.mode is StepMode.CHARGE
    ]
    check.has_single_limit = check.enforced_indexes == [0]
    check.slot_indexes = [index for index, step in enumerate(steps) if step.policy.limit.holds_slot]
    check.is_refundable = bool(check.slot_indexes) or any(
        rule.metered or rule.count_if for rule in rules
    )
    return check


def _get_write_order(rules: Sequence[ResolvedRule]) -> list[int]:
    order = list(range(len(rules)))
    policy_ids = [{policy.id for policy in rule.policies} for rule in rules]
    if len(set().union(*policy_ids)) < sum(map(len, policy_ids)):
        # If several steps write one record, the last write wins, so sort by ascending cost.
        priorities = [(not rule.shadow, rule.cost, rule.metered) for rule in rules]
        order.sort(key=priorities.__getitem__)
    return order
