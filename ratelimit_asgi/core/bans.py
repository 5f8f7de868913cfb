"""Starts a ban when a rule that has one refuses a key."""

from ratelimit_asgi.algorithms import EXPIRES, NEVER, WAIT, Outcome
from ratelimit_asgi.stores.steps import Keys, Step

from .check import Check
from .result import CheckResult, CheckRunner, MaybeAwaitable, Source, wait_for_result

_CACHE = Source.CACHE


class BanTrigger:
    """A `CheckRunner` around `inner` that starts bans, and extends a refusal's wait to match."""

    def __init__(self, inner: CheckRunner) -> None:
        self._inner = inner

    def run_check(self, check: Check, keys: Keys) -> MaybeAwaitable[CheckResult]:
        """Decide `check` for `keys`, and start the ban of each rule that refuses."""
        result = self._inner.run_check(check, keys)
        if not check.bans:
            return result
        if isinstance(result, CheckResult):
            # A cached refusal was extended when it was first returned.
            if result.allowed or result.source is _CACHE:
                return result
            if not result.list_triggered_bans():
                return _extend_waits(result)
        return self._start_bans(result)

    async def _start_bans(self, pending: MaybeAwaitable[CheckResult]) -> CheckResult:
        result = pending if isinstance(pending, CheckResult) else await pending
        if result.allowed:
            return result
        for index in result.list_triggered_bans():
            check = Check([Step(result.check.steps[index].policy)])
            started = await wait_for_result(self._inner.run_check(check, (result.keys[index],)))
            # A ban has capacity for one hit, so the time until it refills is the wait.
            [(_, remaining, refill, expires, receipt, delay)] = started.outcomes
            result.outcomes[index] = refill, remaining, refill, expires, receipt, delay
        return _extend_waits(result)


def _extend_waits(refusal: CheckResult) -> CheckResult:
    """Extend the waits of each banned rule in `refusal` to the end of its ban, in place."""
    outcomes = refusal.outcomes
    for ban_index, trigger_indexes in refusal.check.bans.items():
        if outcomes[ban_index][WAIT]:
            for index in trigger_indexes:
                outcomes[index] = _extend_to_ban(outcomes[index], outcomes[ban_index])
    return refusal


def _extend_to_ban(outcome: Outcome, ban: Outcome) -> Outcome:
    wait, _, _, expires, receipt, _ = outcome
    refill = max(wait, ban[WAIT])
    return NEVER if wait == NEVER else refill, 0, refill, max(expires, ban[EXPIRES]), receipt, 0
