"""Results in the form that users read."""

from collections.abc import Iterable
from dataclasses import dataclass

from ratelimit_asgi.algorithms import NEVER, SECOND, Outcome
from ratelimit_asgi.algorithms.rates import MAX_AMOUNT
from ratelimit_asgi.stores.steps import Policy, StepMode

from .result import CheckResult, rank_outcome


@dataclass(slots=True)
class Decision:
    """The state of the most restrictive limit or, on a refusal, the one with the longest wait.

    Times are in seconds.
    """

    allowed: bool
    type: str | None
    """The cause of a refusal, as the `type` in the response body. `None` if allowed."""
    name: str
    key: str
    """The client key as stored: `ip:192.0.2.1`, `user:42`, or a digest for a secret."""
    limit: int
    remaining: int
    retry_after: float | None
    """0 if allowed. `None` if the hit can never be admitted."""
    reset_after: float
    """The time until the counter is fully reset."""
    delay: float = 0
    """The time spent in a queue."""
    degraded: bool = False
    """Whether the decision was made during an outage of the store."""
    shadow: bool = False
    """Whether this part belongs to a shadow rule, which reports but never refuses."""
    parts: tuple[Decision, ...] = ()
    """One decision for each limit that applied."""


@dataclass(frozen=True)
class Usage:
    """The state of one key in one `policy`. For a ban, `decision.allowed` means not banned."""

    policy: Policy
    decision: Decision

    @property
    def in_use(self) -> bool:
        """Whether the store has a record for the key."""
        return self.decision.reset_after > 0


_UNLIMITED = Decision(True, None, "unlimited", "", MAX_AMOUNT, MAX_AMOUNT, 0, 0)
_SHADOW = StepMode.SHADOW


def build_decision(results: Iterable[CheckResult]) -> Decision:
    """Combine the `results` of one request's checks. With no results, it is unlimited."""
    parts = []
    limiting_part = _UNLIMITED
    limiting_outcome: Outcome | None = None
    max_delay, any_degraded = 0.0, False
    for result in results:
        check, degraded = result.check, result.degraded
        any_degraded |= degraded
        for index, step in enumerate(check.steps):
            if index in check.bans:
                continue
            wait, remaining, _, expires, now, delay = outcome = result.outcomes[index]
            part = Decision(
                not wait,
                result.get_refusal_type(index) if wait else None,
                step.policy.name,
                result.keys[index],
                step.policy.limit.capacity,
                remaining,
                None if wait == NEVER else wait / SECOND,
                (expires - now) / SECOND if expires > now else 0,
                0 if wait else delay / SECOND,
                degraded,
                step.mode is _SHADOW,
            )
            parts.append(part)
            if part.shadow:
                continue
            if part.delay > max_delay:
                max_delay = part.delay
            if limiting_outcome is None or rank_outcome(outcome) < rank_outcome(limiting_outcome):
                limiting_part, limiting_outcome = part, outcome
    return Decision(
        limiting_part.allowed,
        limiting_part.type,
        limiting_part.name,
        limiting_part.key,
        limiting_part.limit,
        limiting_part.remaining,
        limiting_part.retry_after,
        limiting_part.reset_after,
        max_delay if limiting_part.allowed else 0,
        any_degraded,
        False,
        tuple(parts),
    )
