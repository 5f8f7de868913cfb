"""Decides a check for a local store, which then saves the updates.

`redis/check.lua` does both in Lua.
"""

from collections.abc import Callable, Sequence
from typing import Final

from ratelimit_asgi.algorithms import EXPIRES, REMAINING, WAIT, Outcome, State
from ratelimit_asgi.algorithms.base import EntryWrites

from .steps import Keys, Step, StepMode, is_refused

type Record = tuple[int, int, State, dict[int, State | bytes] | None]
"""A key's expiry in Unix microseconds, its eviction rank, state and, in memory, entries."""

type Update = tuple[Outcome, str, Record | None, int, int, State, EntryWrites | None]
"""A step's outcome, key and unexpired record, then its new expiry, rank, state and entries."""

UPDATE_OUTCOME: Final = 0

# The eviction ranks. A full store evicts the lowest first.
HAS_REMAINING: Final = 0
EXHAUSTED: Final = 1
PINNED: Final = 2

_CHARGE, _FORCE = StepMode.CHARGE, StepMode.FORCE


class CheckEvaluator:
    """Evaluates checks on a store's records, one at a time. It is also each step's `EntryReader`.

    get_record     returns a key's record, even if it has expired, or `None`
    get_entry      returns a numbered entry of a key's record, or `None`
    clear_entries  deletes the entries of an expired record
    """

    __slots__ = ("_clear_entries", "_get_entry", "_get_record", "_key")

    def __init__(
        self,
        get_record: Callable[[str], Record | None],
        get_entry: Callable[[str, int], State | None],
        clear_entries: Callable[[str], object],
    ) -> None:
        self._get_record, self._get_entry = get_record, get_entry
        self._clear_entries = clear_entries
        self._key = ""
        """The key of the record that the current step reads."""

    def __call__(self, index: int) -> State | None:
        return self._get_entry(self._key, index)

    def evaluate_check(
        self, steps: tuple[Step, ...], keys: Keys, now: int
    ) -> tuple[list[Outcome], list[Update]]:
        """Return each step's outcome at `now` (Unix microseconds), and the updates to save."""
        outcomes: list[Outcome] = []
        updates: list[Update] = []
        needs_revision = False
        for step in steps:
            updates.append(update := self.evaluate_step(step, keys[len(outcomes)], now))
            outcomes.append(outcome := update[UPDATE_OUTCOME])
            if outcome[WAIT] or not step.adds_usage:
                needs_revision = True
        if needs_revision:
            updates = self.revise_updates(steps, outcomes, updates, now)
        return outcomes, updates

    def evaluate_step(self, step: Step, client_key: str, now: int) -> Update:
        """Return what `step` would save for `client_key`, if its check were admitted."""
        self._key = key = step.record_prefix + client_key
        state = None
        if record := self._get_record(key):
            expires, _, state, _ = record
            if expires <= now:
                self._clear_entries(key)
                record = state = None
        outcome, state, writes = step.apply(state, now, step.cost, self)
        rank = PINNED if step.pinned else HAS_REMAINING if outcome[REMAINING] else EXHAUSTED
        return outcome, key, record, outcome[EXPIRES], rank, state, writes

    def revise_updates(
        self, steps: tuple[Step, ...], outcomes: list[Outcome], updates: Sequence[Update], now: int
    ) -> list[Update]:
        """Return the updates to save, and remove the uncharged steps' costs from `outcomes`.

        This is needed unless every step adds usage and has no wait.
        """
        refused = is_refused(steps, outcomes)
        revised: list[Update] = []
        index = -1
        for outcome, key, record, expires, rank, state, writes in updates:
            index += 1
            step, wait = steps[index], outcome[WAIT]
            if (refused or wait or step.is_peek) and step.mode is not _FORCE:
                self._key = key
                old_expires, old_rank, old_state, _ = record or (0, HAS_REMAINING, None, None)
                usage, state, writes = step.policy.limit.take(old_state, now, 0, self)
                _, remaining, refill, expires, receipt, delay = usage
                outcomes[index] = wait, remaining, refill, expires, receipt, delay
                if old_state is None or not refused:
                    continue
                # A refused key is evicted last. Saving also deletes expired entries, and extends
                # the expiry of a bucket whose rate has been lowered.
                rank = PINNED if wait else old_rank
                if not (writes or (expires > old_expires and step.mode is _CHARGE)):
                    if rank == old_rank:
                        continue
                    expires, state = old_expires, old_state
            if expires > now:
                revised.append((outcome, key, record, expires, rank, state, writes))
            elif record:
                # An expiry of 0 holds even if the clock steps back.
                revised.append((outcome, key, record, 0, rank, state, writes))
        return revised
