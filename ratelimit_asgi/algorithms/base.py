"""The interface between an algorithm and the stores, the engine and the tools."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib.resources import files
from typing import ClassVar, Final

from .rates import format_duration, parse_rate

NEVER = -1
"""The `wait` of a hit that will never be admitted."""

type State = tuple[int, ...]
"""One key's stored state: a few integers, each below 2**53 so that Lua holds it exactly."""

type EntryReader = Callable[[int], State | None]
"""Returns a key's entry at an index, or `None`. Entries hold the state that few steps read."""

type Outcome = tuple[int, int, int, int, int, int]
"""(wait, remaining, refill, expires, receipt, delay), with times in microseconds.

wait       0 if the hit is admitted; else the minimum time until it would be, or `NEVER`
remaining  units left after the charge
refill     time until `remaining` next increases
expires    Unix time at which the limit is fully reset and the store may delete the key
receipt    Unix time of the charge, which identifies it to `refund`
delay      time for which an admitted hit is delayed
"""

# The indexes of an `Outcome`. A plain tuple costs a third as much to build as a named one.
WAIT: Final = 0
REMAINING: Final = 1
REFILL: Final = 2
EXPIRES: Final = 3
RECEIPT: Final = 4
DELAY: Final = 5

type EntryWrites = dict[int, State | None]
"""The entries to write, by index. `None` deletes the entry."""

type Result = tuple[Outcome, State, EntryWrites | None]
"""The return value of a step: the outcome, the new state, and the entries to write, if any."""


def read_lua_source(name: str) -> str:
    """Return the source of `name`.lua in this package."""
    return files("ratelimit_asgi.algorithms").joinpath(f"{name}.lua").read_text("utf-8")


class Algorithm(ABC):
    """A limit such as `100/minute`, and the arithmetic that enforces it for one key.

    The steps (`take`, `refund` and `clear`) are pure functions of these parameters:

    state    the key's state, or `None` if the key is new or has expired
    now      Unix time in microseconds on the store's clock, which may have moved backwards
    cost     the number of units to charge or refund
    entry    reads one of the key's entries
    receipt  the `receipt` in the outcome of the charge that is being adjusted
    """

    kind: ClassVar[str]
    """Identifies the layout of the state in stored keys. A new layout needs a new kind."""
    lua: ClassVar[str | None] = None
    """The implementation for Redis: a Lua chunk that returns a table of the same steps."""
    refusal_type: ClassVar[str] = "rate_limit_exceeded"
    """The `type` of a decision that this limit refuses."""
    pinned: ClassVar[bool] = False
    """Whether a full store evicts these keys last."""
    holds_slot: ClassVar[bool] = False
    """Whether a hit takes one slot, whatever its cost, which is leased until it is released."""
    delays_hits: ClassVar[bool] = False
    """Whether an admitted hit may have to wait in a queue."""
    is_ban: ClassVar[bool] = False
    """Whether a record in use means that its key is banned."""
    is_bare_rate: ClassVar[bool] = False
    """Whether the user specified only a rate, so that a caller may choose another algorithm."""
    usage_depends_on_rate: ClassVar[bool] = False
    """Whether a key's used units can be computed only if the true `amount` is known."""
    max_wait: float = math.inf
    """The maximum time, in seconds, that a hit waits for a slot."""

    amount: int
    """The number of units admitted per period."""
    period: int
    """The period in microseconds."""
    capacity: int
    """The maximum number of units admitted at once."""

    def __init__(self, rate: str) -> None:
        self.amount, self.period = parse_rate(str(rate))
        self.capacity = self.amount

    @abstractmethod
    def take(self, state: State | None, now: int, cost: int, entry: EntryReader) -> Result:
        """Charge `cost` units, even if they exceed the limit, and report the required wait.

        The store saves the result only if the wait is 0 or the charge is forced. To read a key's
        current usage, the store passes a `cost` of 0.
        """

    @abstractmethod
    def refund(
        self, state: State | None, now: int, cost: int, entry: EntryReader, receipt: int
    ) -> Result:
        """Refund `cost` units of the charge identified by `receipt`, unless it has expired."""

    def clear(
        self, state: State | None, now: int, cost: int, entry: EntryReader, receipt: int
    ) -> Result:
        """Reset the key to the state of a new key."""
        return self.take(None, now, 0, entry)

    def get_charged_units(self, cost: int, outcome: Outcome) -> int:
        """Return the units held by a hit of `cost` that was admitted with `outcome`."""
        return cost

    def never_admits(self, cost: int) -> bool:
        """Return whether a hit of `cost` is refused even on a new key."""
        return cost > self.capacity or not self.capacity

    def lua_arguments(self, now: int) -> tuple[int, ...]:
        """Return the Lua steps' `limit` argument, which must stay valid for an hour after `now`."""
        return self.amount, self.period, self.capacity

    def get_max_hits(self, duration: int, cost: int) -> int | None:
        """Return an upper bound on the hits of `cost` admitted in any `duration` microseconds.

        `cost` is at least 1. `None` means that no bound is known.
        """
        return None

    def get_max_burst(self, cost: int) -> int | None:
        """Return an upper bound on the hits of `cost` admitted in excess of the average rate.

        `cost` is at least 1. `None` means that no bound is known.
        """
        return None

    def is_unreachable_behind(self, outer: Algorithm, *, outer_cost: int, cost: int) -> bool:
        """Return whether hits that `outer` admitted first can provably never exhaust this limit.

        Each hit costs `outer_cost` units of `outer` and `cost` units of this limit, both 1 or more.
        """
        return False

    @property
    def span(self) -> str:
        """The period as text, such as `minute` or `5 seconds`."""
        return format_duration(self.period).removeprefix("1 ")

    @property
    def rate(self) -> str:
        """The amount and the period as text, such as `100/minute`."""
        return f"{self.amount}/{self.span}"

    @property
    def identity(self) -> str:
        """Part of the stored key: limits with equal identities share counters, at any amount."""
        return f"{self.kind}:{self.period}"

    @property
    def label(self) -> str:
        """Part of a default rule name: if it changes, an unnamed rule's counters restart."""
        return str(self)

    def format_without_amount(self) -> str:
        """Return the limit as text with `?` for the amount, for a limit whose amount is unknown."""
        return f"?/{self.span} {self.kind}"

    def __str__(self) -> str:
        return f"{self.rate} {self.kind}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.kind, self.amount, self.period))
