"""The context manager that `limiter.acquire` returns."""

from ratelimit_asgi._support.background import run_blocking, run_in_background, run_shielded
from ratelimit_asgi.core.check import Check
from ratelimit_asgi.core.decision import Decision, build_decision
from ratelimit_asgi.core.reservation import Reservation
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.stores.steps import Keys

from .enforcer import Enforcer
from .responses import RateLimitExceeded


class AcquireContext:
    """Entering waits up to `max_wait` seconds for `check`, and returns the `Decision`.

    Exiting releases any slot. Like a semaphore, one instance may be entered many times at once.
    """

    def __init__(self, enforcer: Enforcer, check: Check, keys: Keys, max_wait: float) -> None:
        only_holds_slots = check.slot_indexes and len(check.slot_indexes) == len(check.steps)
        if only_holds_slots and check.rules[0].cost != 1:
            raise ConfigError("a Concurrency assigns each caller one slot; omit the cost")
        self._enforcer, self._check, self._keys, self._max_wait = enforcer, check, keys, max_wait
        self._reservations: list[Reservation | None] = []
        """One for each caller inside the block. `None` if it has no slot to release."""

    async def __aenter__(self) -> Decision:
        if not (self._enforcer.enabled and self._check.steps):
            self._reservations.append(None)
            return build_decision(())
        reservation = await self._enforcer.engine.acquire(self._check, self._keys, self._max_wait)
        if not reservation.result.allowed:
            raise RateLimitExceeded(self._enforcer.responder, reservation.result)
        self._reservations.append(reservation if self._check.slot_indexes else None)
        return build_decision((reservation.result,))

    async def __aexit__(self, *exc_info: object) -> None:
        if reservation := self._reservations.pop():
            await run_shielded(reservation.release())

    def __enter__(self) -> Decision:
        return run_blocking(self.__aenter__())

    def __exit__(self, *exc_info: object) -> None:
        if reservation := self._reservations.pop():
            # Unlike `run_blocking`, this is not cancelled by KeyboardInterrupt.
            run_in_background(reservation.release()).result()
