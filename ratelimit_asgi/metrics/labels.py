"""Maps the result of a check to the labels under which it is counted."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ratelimit_asgi.algorithms import DELAY, SECOND, WAIT
from ratelimit_asgi.core.check import Check
from ratelimit_asgi.core.result import CheckResult, Source
from ratelimit_asgi.stores.steps import Policy

MAX_RULE_COUNT = 1000
OVERFLOW_RULE_NAME = "(other)"

_CAUSES_BY_REFUSAL_TYPE = frozendict(
    quota_exceeded="quota",
    concurrency_exceeded="concurrency",
    banned="ban",
    limiter_unavailable="outage",
)


class DecisionLabels(NamedTuple):
    """One rule's decision on one request. The field names are the metrics' label names."""

    rule: str
    outcome: str = "admitted"
    cause: str = "none"
    """The cause of a refusal, or "shadow" if a shadow rule would have refused."""


class RefusingStep(NamedTuple):
    """A step whose key exceeded `policy`. `cause` is the label of that name."""

    step_index: int
    policy: Policy
    cause: str


@dataclass(frozen=True, slots=True, eq=False)
class CheckSummary:
    """How to count a result. Equal results share an instance, so counting is one dict lookup."""

    labels: tuple[DecisionLabels, ...]
    refusing_steps: tuple[RefusingStep, ...]
    policies: tuple[Policy, ...]


def summarize_result(result: CheckResult) -> CheckSummary:
    """Return the summary of `result`.

    An admission is counted for each rule, and a refusal only for the rule in the response.
    """
    if not result.allowed:
        index = result.get_limiting_index()
        return _summarize_refusal(result.check, index, result.get_refusal_type(index))
    for outcome in result.outcomes:
        if outcome[WAIT] and result.source is not Source.UNAVAILABLE:
            indexes = [index for index, outcome in enumerate(result.outcomes) if outcome[WAIT]]
            return summarize_admission(result.check, *indexes)
    return summarize_admission(result.check)


@lru_cache(maxsize=1024)
def summarize_admission(check: Check, *shadow_indexes: int) -> CheckSummary:
    """Return the summary of an admitted `check` whose `shadow_indexes` would have refused."""
    policies = tuple([step.policy for step in check.steps])
    labels = {policy.name: DecisionLabels(policy.name) for policy in policies}
    refusing_steps = {}
    for index in shadow_indexes:
        policy = policies[index]
        labels[policy.name] = DecisionLabels(policy.name, cause="shadow")
        refusing_steps[policy.name] = RefusingStep(index, policy, "shadow")
    return CheckSummary(tuple(labels.values()), tuple(refusing_steps.values()), policies)


@lru_cache(maxsize=1024)
def _summarize_refusal(check: Check, index: int, refusal_type: str) -> CheckSummary:
    policies = tuple([step.policy for step in check.steps])
    policy, cause = policies[index], _CAUSES_BY_REFUSAL_TYPE.get(refusal_type, "rate")
    refusing_steps = () if cause == "outage" else (RefusingStep(index, policy, cause),)
    return CheckSummary((DecisionLabels(policy.name, "refused", cause),), refusing_steps, policies)


def get_queue_delay(result: CheckResult) -> tuple[str, float]:
    """Return the name of the rule that delays `result` longest, and that delay in seconds."""
    index = max(result.check.enforced_indexes, key=lambda index: result.outcomes[index][DELAY])
    return result.check.steps[index].policy.name, result.delay / SECOND


class BoundedRuleNames:
    """Limits the cardinality of the `rule` label, as an app may name a rule for each customer."""

    def __init__(self, known_names: Iterable[str] = ()) -> None:
        self._known_names = set(known_names)

    def get_label(self, name: str) -> str:
        """Return `name` or, after `MAX_RULE_COUNT` other names, `OVERFLOW_RULE_NAME`."""
        if name not in self._known_names:
            if len(self._known_names) >= MAX_RULE_COUNT:
                return OVERFLOW_RULE_NAME
            self._known_names.add(name)
        return name
