"""The result of a check, and the interface of everything that produces one."""

from collections.abc import Awaitable, Mapping
from enum import Enum, auto
from typing import Protocol

from ratelimit_asgi.algorithms import DELAY, EXPIRES, NEVER, REMAINING, WAIT, Outcome
from ratelimit_asgi.stores.steps import Keys, is_refused

from .check import Check, StoreTarget

type MaybeAwaitable[T] = T | Awaitable[T]
"""A value if it is available at once, as with a local store, and otherwise an awaitable of it."""


class Source(Enum):
    """What produced a result."""

    STORE = auto()
    CACHE = auto()
    """The store, less than a second earlier."""
    FALLBACK = auto()
    """The fallback store, or `on_outage="allow"`."""
    UNAVAILABLE = auto()
    """Nothing: the check needed the primary store, which is in an outage."""


# A module global loads faster than an enum member.
_FALLBACK, _UNAVAILABLE = Source.FALLBACK, Source.UNAVAILABLE


class CheckResult:
    """The `outcomes` that `source` returned for `check` on `keys`, one for each step."""

    __slots__ = ("allowed", "check", "keys", "needs_reservation", "outcomes", "source")

    def __init__(self, check: Check, keys: Keys, outcomes: list[Outcome], source: Source) -> None:
        self.check = check
        self.keys = keys
        self.outcomes = outcomes
        self.source = source
        self.allowed = True
        self.needs_reservation = check.is_refundable
        """Whether the check is unfinished: it has a delay, or may be adjusted later."""
        for outcome in outcomes:
            if outcome[WAIT] or outcome[DELAY]:
                self.allowed = not is_refused(check.steps, outcomes)
                self.needs_reservation = self.allowed and (check.is_refundable or self.delay > 0)
                break

    @property
    def delay(self) -> int:
        """The microseconds that an admitted check spends in its queues."""
        max_delay = 0
        for index in self.check.enforced_indexes if self.allowed else ():
            if self.outcomes[index][DELAY] > max_delay:
                max_delay = self.outcomes[index][DELAY]
        return max_delay

    @property
    def degraded(self) -> bool:
        """Whether the check was decided without the primary store."""
        return self.source is _FALLBACK or self.source is _UNAVAILABLE

    def get_adjustment_target(self) -> StoreTarget:
        """Return the store that recorded this result's charges."""
        return StoreTarget.FALLBACK if self.degraded else StoreTarget.PRIMARY

    def get_limiting_index(self) -> int:
        """Return the index of the most restrictive enforced step."""
        indexes = self.check.enforced_indexes
        if len(indexes) == 1:
            return indexes[0]
        return min(indexes, key=lambda index: rank_outcome(self.outcomes[index]))

    def get_refusal_type(self, index: int) -> str:
        """Return why the step at `index` refused, as the `type` in the body of a refusal."""
        if self.source is _UNAVAILABLE:
            return "limiter_unavailable"
        for ban_index, trigger_indexes in self.check.bans.items() if self.check.bans else ():
            if index in trigger_indexes and self.outcomes[ban_index][WAIT]:
                index = ban_index
                break
        return self.check.steps[index].policy.limit.refusal_type

    def list_triggered_bans(self) -> list[int]:
        """Return the indexes of the bans that are not active yet, although their rule refused."""
        outcomes = self.outcomes
        return [
            ban_index
            for ban_index, indexes in self.check.bans.items()
            if not outcomes[ban_index][WAIT] and any(outcomes[index][WAIT] for index in indexes)
        ]

    def replace_outcomes(
        self, replacements: Mapping[int, Outcome], source: Source | None = None
    ) -> CheckResult:
        """Return a copy with other outcomes at the given indexes, and `source` unless `None`."""
        outcomes = self.outcomes.copy()
        for index, outcome in replacements.items():
            outcomes[index] = outcome
        return CheckResult(self.check, self.keys, outcomes, source or self.source)


def rank_outcome(outcome: Outcome) -> tuple[bool, int, int, int]:
    """Return a sort key that puts the longest wait first, then the least remaining capacity."""
    return outcome[WAIT] != NEVER, -outcome[WAIT], outcome[REMAINING], -outcome[EXPIRES]


class CheckRunner(Protocol):
    """The interface of `Failover`, and of a wrapper around it such as `BanTrigger`."""

    def run_check(self, check: Check, keys: Keys, /) -> MaybeAwaitable[CheckResult]:
        """Decide `check` for `keys`, one for each step. An outage raises no error."""


async def wait_for_result(result: MaybeAwaitable[CheckResult]) -> CheckResult:
    """Return `result`, after awaiting it if it is still pending."""
    return result if isinstance(result, CheckResult) else await result
