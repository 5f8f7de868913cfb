"""Accumulates one process's statistics for one minute, in bounded memory."""

from collections import Counter, defaultdict
from secrets import token_hex

from ratelimit_asgi.core.result import CheckResult
from ratelimit_asgi.metrics.buffer import DecisionCounts
from ratelimit_asgi.metrics.labels import (
    OVERFLOW_RULE_NAME,
    BoundedRuleNames,
    CheckSummary,
    DecisionLabels,
)
from ratelimit_asgi.stores.steps import Policy

from .heavy_hitters import HeavyHitters
from .limit_ids import get_limit_id
from .snapshot import MAX_REFUSAL_RECORD_COUNT, RefusalRecord, Snapshot

_MAX_LIMITS_PER_RULE = 20

type _Refusal = tuple[str, Policy, str]
"""(key, policy, cause)"""


class MinuteCounters:
    """The counters of `minute`, which is in minutes since the epoch. Not thread-safe."""

    def __init__(self, minute: int) -> None:
        self.minute = minute
        # Random, so that a clock that returns to this minute does not overwrite its snapshot.
        self.worker_id = token_hex(8)
        self._request_count = self._check_count = self._degraded_count = 0
        self._rule_names = BoundedRuleNames()
        self._decisions: Counter[DecisionLabels] = Counter()
        self._limit_ids: defaultdict[str, set[str]] = defaultdict(set)
        self._enforced_refusals: HeavyHitters[_Refusal] = HeavyHitters()
        self._shadow_refusals: HeavyHitters[_Refusal] = HeavyHitters()

    def add_result(self, result: CheckResult, summary: CheckSummary) -> None:
        """Count what `DecisionCounts` omits: the keys that `result` refused, and its source."""
        self._degraded_count += result.degraded
        for index, policy, cause in summary.refusing_steps:
            refusals = self._shadow_refusals if cause == "shadow" else self._enforced_refusals
            refusals.add_item((result.keys[index], policy, cause))

    def add_counts(self, counts: DecisionCounts) -> None:
        """Add `counts`, which were drained from a buffer."""
        self._request_count += counts.request_count
        self._check_count += counts.check_count
        get_label = self._rule_names.get_label
        for (rule, outcome, cause), count in counts.decisions.items():
            self._decisions[DecisionLabels(get_label(rule), outcome, cause)] += count
        for policy in counts.policies:
            if get_label(policy.name) != OVERFLOW_RULE_NAME:
                limit_ids = self._limit_ids[policy.name]
                if len(limit_ids) < _MAX_LIMITS_PER_RULE:
                    limit_ids.add(get_limit_id(policy.limit))

    def build_snapshot(self) -> Snapshot:
        """Return a copy of the current counts."""
        records: Counter[RefusalRecord] = Counter()
        for refusals in self._enforced_refusals, self._shadow_refusals:
            for (key, policy, cause), count in refusals.get_most_common(MAX_REFUSAL_RECORD_COUNT):
                records[RefusalRecord(key, policy.name, cause, get_limit_id(policy.limit))] += count
        return Snapshot(
            self._request_count,
            self._check_count,
            self._degraded_count,
            self._decisions.copy(),
            records,
            {(name, limit_id) for name, ids in self._limit_ids.items() for limit_id in ids},
            worker_count=1,
        )
