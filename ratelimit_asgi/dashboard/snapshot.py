"""The statistics of a time interval, which workers serialize, exchange and sum."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ratelimit_asgi.metrics.labels import DecisionLabels

LAYOUT_VERSION = 2
"""Part of the namespace, so that workers with different layouts ignore each other's snapshots."""

MAX_REFUSAL_RECORD_COUNT = 100
"""The records kept per minute for enforced rules, and again for shadow rules."""


class RefusalRecord(NamedTuple):
    """A client `key` that `rule` refused or, if `cause` is "shadow", would have refused."""

    key: str
    rule: str
    cause: str
    limit_id: str
    """The limit that applied to this client, which may depend on its plan."""


def split_shadow_refusals(
    refusals: Counter[RefusalRecord],
) -> tuple[Counter[RefusalRecord], Counter[RefusalRecord]]:
    """Return the `refusals` by enforced rules, and those by shadow rules."""
    shadow = Counter({record: refusals[record] for record in refusals if record.cause == "shadow"})
    return refusals - shadow, shadow


@dataclass(slots=True)
class Snapshot:
    """The counts of one worker in one minute, or a sum of such counts."""

    request_count: int = 0
    check_count: int = 0
    degraded_count: int = 0
    """The checks that were decided without the primary store."""
    decisions: Counter[DecisionLabels] = field(default_factory=Counter)
    refusals: Counter[RefusalRecord] = field(default_factory=Counter)
    limits: set[tuple[str, str]] = field(default_factory=set)
    """The rule name and limit ID of each limit that was applied."""
    worker_count: int = 0

    @classmethod
    def merge(cls, snapshots: Iterable[Snapshot]) -> Self:
        """Return the sum of `snapshots`."""
        total = cls()
        for snapshot in snapshots:
            total.request_count += snapshot.request_count
            total.check_count += snapshot.check_count
            total.degraded_count += snapshot.degraded_count
            total.decisions.update(snapshot.decisions)
            total.refusals.update(snapshot.refusals)
            total.limits |= snapshot.limits
            total.worker_count += snapshot.worker_count
        return total

    @property
    def refused_count(self) -> int:
        """The number of refused requests."""
        return sum(count for labels, count in self.decisions.items() if labels.outcome == "refused")

    @property
    def admitted_count(self) -> int:
        """The number of admitted requests."""
        # A request's first check may be counted in one minute, and its refusal in the next.
        return max(self.request_count - self.refused_count, 0)

    def trim_refusals(self) -> Self:
        """Keep only the most frequent refusal records, and return this snapshot."""
        groups = split_shadow_refusals(self.refusals)
        self.refusals = Counter(
            dict(item for group in groups for item in group.most_common(MAX_REFUSAL_RECORD_COUNT))
        )
        return self

    def serialize(self) -> str:
        """Return one worker's snapshot as JSON. A change to this needs a new `LAYOUT_VERSION`."""
        # Rule names and limit IDs are long and repeated, so rows refer to a table of strings.
        string_indexes: dict[str, int] = {}

        def intern_strings(strings: Iterable[str]) -> list[int]:
            return [string_indexes.setdefault(string, len(string_indexes)) for string in strings]

        totals = [self.request_count, self.check_count, self.degraded_count]
        tables = [
            [[count, *intern_strings(labels)] for labels, count in self.decisions.items()],
            [[count, *intern_strings(record)] for record, count in self.refusals.items()],
            [intern_strings(limit) for limit in self.limits],
        ]
        return json.dumps([totals, list(string_indexes), *tables], separators=(",", ":"))

    @classmethod
    def deserialize(cls, text: str) -> Self:
        """Return the snapshot for which `serialize` returned `text`."""
        totals, strings, decisions, refusals, limits = json.loads(text)
        request_count, check_count, degraded_count = totals

        def get_strings(indexes: list[int]) -> list[str]:
            return [strings[index] for index in indexes]

        return cls(
            request_count,
            check_count,
            degraded_count,
            Counter({DecisionLabels(*get_strings(row)): count for count, *row in decisions}),
            Counter({RefusalRecord(*get_strings(row)): count for count, *row in refusals}),
            {(strings[name_index], strings[limit_index]) for name_index, limit_index in limits},
            worker_count=1,
        )
