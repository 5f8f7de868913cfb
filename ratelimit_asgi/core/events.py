"""The events that observers receive."""

from collections.abc import Callable
from dataclasses import dataclass

from ratelimit_asgi._support.logger import logger
from ratelimit_asgi.errors import StoreError

from .decision import Decision, build_decision
from .result import CheckResult


@dataclass(slots=True)
class Decided:
    """One check was admitted or refused."""

    result: CheckResult
    latency: float
    """The seconds that the store took to decide."""
    repeat: bool = False
    """Whether the limiter admitted the same request in an earlier check."""

    @property
    def decision(self) -> Decision:
        """The result as a `Decision`, built on each access."""
        return build_decision((self.result,))


@dataclass(frozen=True)
class Outage:
    """The store with the description `store` stopped responding, with `error`."""

    store: str
    error: StoreError


@dataclass(frozen=True)
class Recovery:
    """The store with the description `store` responds again, after an outage of `seconds`."""

    store: str
    seconds: float


type Event = Decided | Outage | Recovery
type Observer = Callable[[Event], object]

# Keyed by id, as an observer may be unhashable. The value keeps the id from being reused.
_failed_observers: dict[int, Observer] = {}


def notify_observers(observers: list[Observer], event: Event) -> None:
    """Call each of `observers` with `event`. Log an observer's first error, and raise none."""
    for observer in observers:
        try:
            observer(event)
        except Exception:
            if id(observer) not in _failed_observers:
                _failed_observers[id(observer)] = observer
                logger.exception("The observer %r failed. This is logged once.", observer)
