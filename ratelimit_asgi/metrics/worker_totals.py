"""Cumulative metric values, summed over the workers of one server."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
lazy import fcntl

from .labels import BoundedRuleNames

type Series = tuple[str, ...]
"""A metric's name, its `rule` label (or "" if it has none), and any further labels."""


@dataclass
class Totals:
    """The value of each series, and the IDs of the processes whose store is unavailable."""

    values: dict[Series, float] = field(default_factory=dict)
    outage_pids: set[int] = field(default_factory=set)

    def add_increments(self, increments: Mapping[Series, float], in_outage: bool) -> None:
        """Add `increments`, and record whether this process is `in_outage`."""
        rule_names = BoundedRuleNames(rule for _, rule, *_ in self.values if rule)
        for (metric, rule, *labels), increment in increments.items():
            series = metric, rule and rule_names.get_label(rule), *labels
            self.values[series] = self.values.get(series, 0) + increment
        other_pids = set(filter(_is_running, self.outage_pids - {os.getpid()}))
        self.outage_pids = other_pids | {os.getpid()} if in_outage else other_pids


class WorkerTotals:
    """`Totals` in the file at `path` or, if that is `None`, in this process's memory.

    All workers add to one sum, so replacing a worker neither lowers it nor enlarges the file.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._totals = Totals()

    def add_increments(self, increments: Mapping[Series, float], in_outage: bool) -> Totals:
        """Update the totals as `Totals.add_increments` does, and return a copy. Not thread-safe."""
        if self._path is None:
            self._totals.add_increments(increments, in_outage)
            return Totals(self._totals.values.copy(), self._totals.outage_pids)
        with self._path.with_suffix(".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            totals = Totals()
            with suppress(FileNotFoundError):
                values, pids = json.loads(self._path.read_bytes())
                totals = Totals({tuple(series): value for series, value in values}, set(pids))
            totals.add_increments(increments, in_outage)
            # The rename is atomic, so a worker killed while writing does not corrupt the totals.
            temporary_path = self._path.with_suffix(".new")
            temporary_path.write_text(json.dumps([[*totals.values.items()], [*totals.outage_pids]]))
            temporary_path.replace(self._path)
            return totals


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError, PermissionError:
        return False
    return True
