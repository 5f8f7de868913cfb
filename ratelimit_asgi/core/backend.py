"""The state that an engine replaces after a fork, and within `isolated()`."""

from collections.abc import Iterable
from functools import lru_cache

from ratelimit_asgi.stores.steps import Policy, Step, StepMode

from .bans import BanTrigger
from .check import Check, StoreTarget
from .clock import Clock, ClockFunction
from .events import Observer
from .failover import Failover, StoreSettings
from .result import CheckResult


class Backend:
    """A clock, and the `CheckRunner`s in front of the store that `settings` names."""

    def __init__(
        self, settings: StoreSettings, clock: ClockFunction | None, observers: list[Observer]
    ) -> None:
        self.clock = Clock(clock)
        self.failover = Failover(settings, self.clock, observers)
        self.ban_trigger = BanTrigger(self.failover)
        """Decides any check. `failover` alone is enough for one with no bans."""

    async def run_steps(
        self, keyed_steps: Iterable[tuple[Step, str]], target: StoreTarget = StoreTarget.ANY
    ) -> CheckResult:
        """Run at least one step, each on its key, as one check on the store `target`."""
        steps, keys = zip(*keyed_steps, strict=True)
        if target is StoreTarget.FALLBACK:
            return self.failover.run_on_fallback(Check(steps), keys)
        result = self.failover.run_check(Check(steps, target), keys)
        return result if isinstance(result, CheckResult) else await result

    async def reset_counters(self, counters: Iterable[tuple[Policy, str]]) -> bool:
        """Clear each key's counter in its policy. Return false if the primary store failed.

        Concurrency slots are kept, because they belong to requests that are still running.
        """
        keyed_steps = [
            (_get_clear_step(policy), key)
            for policy, key in counters
            if not policy.limit.holds_slot
        ]
        if not keyed_steps:
            return True
        result = await self.run_steps(keyed_steps, StoreTarget.PRIMARY)
        if self.failover.has_used_fallback:
            await self.run_steps(keyed_steps, StoreTarget.FALLBACK)
        return not result.degraded


@lru_cache(maxsize=4096)
def _get_clear_step(policy: Policy) -> Step:
    return Step(policy, 0, StepMode.FORCE, "clear")
