"""The operations that a store executes, and the names under which it keeps their state."""

import re
from base64 import urlsafe_b64encode
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from hashlib import blake2b
from typing import Final, Literal
from urllib.parse import quote

from ratelimit_asgi.algorithms import (
    RECEIPT,
    WAIT,
    Algorithm,
    EntryReader,
    Outcome,
    Result,
    State,
)

FORMAT: Final = "v1"
"""The version of the stored layout, which is part of every stored name."""

EVERYONE: Final = "everyone"
"""The key that all clients share."""

type Action = Literal["take", "refund", "renew", "keep", "clear"]
"""The name of the `Algorithm` method that a step calls."""

type Keys = Sequence[str]
"""The encoded client key for each step of a check."""

_MAX_ESCAPED_LENGTH = 96
_match_safe_text = re.compile(rf"[A-Za-z0-9_.@/-]{{0,{_MAX_ESCAPED_LENGTH}}}").fullmatch


def compute_digest(data: bytes, size: int = 12) -> str:
    """Return a hash of `data`, `size` bytes long, in URL-safe base64."""
    return urlsafe_b64encode(blake2b(data, digest_size=size).digest(), padded=False).decode()


def escape_text(text: str) -> str:
    """Encode `text` as short ASCII with no separators. Distinct inputs give distinct results."""
    if _match_safe_text(text):
        return text
    data = text.encode("utf-8", "surrogatepass")
    quoted = quote(data[: _MAX_ESCAPED_LENGTH + 1], safe="@/")
    if len(quoted) <= _MAX_ESCAPED_LENGTH:
        return quoted
    return f"{quoted[:48]}#{compute_digest(data)}"


class Policy:
    """One `limit` under one `name` and key `prefix`. Each client key has a record in it."""

    __slots__ = ("id", "limit", "name", "short_id")

    def __init__(self, limit: Algorithm, name: str, prefix: str) -> None:
        self.limit = limit
        self.name = name
        self.id = f"{prefix}:{FORMAT}:{escape_text(name)}:{limit.identity}:"
        # Local stores repeat this in each of up to half a million keys.
        self.short_id = compute_digest(self.id.encode(), 7)


class StepMode(IntEnum):
    """How a step takes part in its check. The Lua driver uses the same numbers."""

    CHARGE = 0
    """Can refuse the check. Is saved if the check is admitted."""
    PEEK = 1
    """Can refuse the check. Is never saved."""
    SHADOW = 2
    """Cannot refuse the check. Is saved if both the step and the check are admitted."""
    FORCE = 3
    """Cannot refuse the check. Is always saved."""


class Step:
    """One `action` on one `policy`. It holds no client key, so it is built once for all clients.

    `cost` is in the limit's units. `receipt` identifies the charge that an adjustment refers to.
    """

    __slots__ = (
        "action",
        "adds_usage",
        "apply",
        "can_refuse",
        "cost",
        "is_peek",
        "mode",
        "pinned",
        "policy",
        "receipt",
        "record_prefix",
    )

    def __init__(
        self,
        policy: Policy,
        cost: int = 1,
        mode: StepMode = StepMode.CHARGE,
        action: Action = "take",
        receipt: int = 0,
    ) -> None:
        self.policy = policy
        self.cost = cost
        self.mode = mode
        self.action = action
        self.receipt = receipt
        self.can_refuse = mode <= StepMode.PEEK
        self.is_peek = mode is StepMode.PEEK
        self.adds_usage = action == "take" and cost > 0 and not self.is_peek
        self.record_prefix = policy.short_id
        self.pinned = policy.limit.pinned
        self.apply: Callable[[State | None, int, int, EntryReader], Result] = (
            policy.limit.take
            if action == "take"
            else partial(getattr(policy.limit, action), receipt=receipt)
        )

    def build_adjustment(self, action: Action, outcome: Outcome, cost: int | None = None) -> Step:
        """Return the step that applies `action` to the charge that produced `outcome`.

        `cost` is the number of units to adjust, or `None` for the entire charge.
        """
        if cost is None:
            cost = self.policy.limit.get_charged_units(self.cost, outcome)
        return Step(self.policy, cost, StepMode.FORCE, action, outcome[RECEIPT])

    def was_charged(self, outcome: Outcome) -> bool:
        """Return whether this step was saved, given its `outcome` in an admitted check."""
        return not (self.is_peek or outcome[WAIT])


def get_record_keys(steps: tuple[Step, ...], keys: Keys) -> set[str]:
    """Return the keys under which a local store keeps the records of `steps` for `keys`."""
    return {step.record_prefix + keys[index] for index, step in enumerate(steps)}


def is_refused(steps: tuple[Step, ...], outcomes: list[Outcome]) -> bool:
    """Return whether `outcomes`, one for each of `steps`, refuse their check."""
    index = 0
    for outcome in outcomes:
        if outcome[WAIT] and steps[index].can_refuse:
            return True
        index += 1
    return False
