"""Caches a remote store's refusals for up to a second, so that a flood does not reach it."""

from dataclasses import dataclass

from ratelimit_asgi._support.cache import BoundedCache
from ratelimit_asgi.algorithms import SECOND, WAIT, Outcome
from ratelimit_asgi.stores.steps import Keys

from .check import Check
from .result import CheckResult, Source

MAX_ENTRY_COUNT = 10_000
_TTL = SECOND
_CACHE = Source.CACHE


@dataclass(slots=True)
class _Entry:
    """A refusal, valid from `created` until `expires`, both in Unix microseconds."""

    result: CheckResult
    created: int
    expires: int


class RefusalCache(BoundedCache[tuple[str, str], _Entry]):
    """Each recent refusal, under the policy id and key of every step that refused.

    `Failover` consults it. As a wrapper it would add a coroutine to every remote check.
    """

    __slots__ = ("_last_expiry",)

    def __init__(self) -> None:
        super().__init__(MAX_ENTRY_COUNT)
        self._last_expiry = 0

    def get_refusal(self, check: Check, keys: Keys, now: int) -> CheckResult | None:
        """Return a refusal of the same `check` and `keys`, as of `now` (Unix microseconds)."""
        for index, step in enumerate(check.steps):
            entry = self.get((step.policy.id, keys[index]))
            if entry and entry.created <= now < entry.expires:
                result = entry.result
                if result.check is check and result.keys == keys:
                    outcomes = _advance_outcomes(result.outcomes, now - entry.created)
                    return CheckResult(check, keys, outcomes, _CACHE)
        if now > self._last_expiry:
            self.clear()
        return None

    def put_refusal(self, result: CheckResult, now: int) -> None:
        """Cache `result`, which the store returned at `now` (Unix microseconds)."""
        # Another process's refund or release can end a refundable check's refusal at any time.
        if result.check.is_refundable or not result.check.enforced_indexes:
            return
        if result.check.bans and result.list_triggered_bans():
            return  # The ban that is about to start will lengthen the wait.
        self._last_expiry = now + _TTL
        entry = _Entry(result, now, now + _TTL)
        for index, step in enumerate(result.check.steps):
            wait = result.outcomes[index][WAIT]
            if wait and step.can_refuse:
                counter = step.policy.id, result.keys[index]
                self._discard_entry(counter)
                self.put(counter, entry)
            if wait > 0:
                entry.expires = min(entry.expires, now + wait)

    def invalidate(self, check: Check, keys: Keys) -> None:
        """Discard the refusals that depend on a counter which `check` changes for `keys`."""
        for index, step in enumerate(check.steps):
            self._discard_entry((step.policy.id, keys[index]))

    def _discard_entry(self, counter: tuple[str, str]) -> None:
        if entry := self.pop(counter, None):
            entry.expires = 0  # It may be stored under other counters too.


def _advance_outcomes(outcomes: list[Outcome], elapsed: int) -> list[Outcome]:
    """Return `outcomes` as they stand `elapsed` microseconds later."""
    return [
        (wait - elapsed if wait > 0 else wait, remaining, refill - elapsed, end, time + elapsed, 0)
        for wait, remaining, refill, end, time, _ in outcomes
    ]
