"""The only interface through which upper layers count, read and reset usage."""

from collections.abc import Awaitable, Callable, Generator, Iterable
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import batched, product
from time import perf_counter
from typing import Protocol
from weakref import WeakSet

from ratelimit_asgi._support.fork import call_after_fork
from ratelimit_asgi.errors import StoreError
from ratelimit_asgi.stores import MemoryStore, Store
from ratelimit_asgi.stores.steps import Keys, Policy, Step, StepMode

from .acquire import wait_for_admission
from .backend import Backend
from .check import Check
from .clock import Clock, ClockFunction
from .decision import Usage, build_decision
from .events import Decided, Observer, Outage, notify_observers
from .failover import OutagePolicy, StoreSettings
from .reservation import Reservation, open_reservation
from .result import CheckResult, MaybeAwaitable

# A store serves no other request while it executes a check.
_MAX_STEPS_PER_READ = 100


class StoreHandle(Protocol):
    """A read-only view of an engine's store. A fork or `isolated()` creates a new handle."""

    @property
    def store(self) -> Store:
        """The primary store."""

    @property
    def clock(self) -> Clock:
        """The limiter's clock."""

    @property
    def outage(self) -> Outage | None:
        """The current outage, if any."""


class Engine:
    """Decides checks on the store in `settings`. A `clock` other than `None` overrides its time."""

    run_simple_check: Callable[[Check, Keys], MaybeAwaitable[CheckResult]]
    """`run_check` for a request's first check, if it has no bans. It is faster."""

    def __init__(self, settings: StoreSettings, clock: ClockFunction | None) -> None:
        self._settings = settings
        self._clock_function = clock
        self._observers: list[Observer] = []
        self._create_backends()
        _engines.add(self)

    def run_check(
        self, check: Check, keys: Keys, repeat: bool = False
    ) -> MaybeAwaitable[CheckResult]:
        """Decide `check` for `keys`, one for each step, and notify the observers.

        `repeat` is true if this engine admitted the same request in an earlier check. A check
        that takes slots must use `open_reservation` instead, so that they are released.
        """
        runner = self._backend.ban_trigger if check.bans else self._backend.failover
        if not self._observers:
            return runner.run_check(check, keys)
        start_time = perf_counter()
        result = runner.run_check(check, keys)
        if not isinstance(result, CheckResult):
            return self._report_on_reply(result, start_time, repeat)
        notify_observers(self._observers, Decided(result, perf_counter() - start_time, repeat))
        return result

    def report_result(self, result: CheckResult, latency: float, repeat: bool = False) -> None:
        """Notify the observers of `result`, which the store took `latency` seconds to decide."""
        if self._observers:
            notify_observers(self._observers, Decided(result, latency, repeat))

    def open_reservation(self, check: Check, keys: Keys) -> Awaitable[Reservation]:
        """Decide `check` for `keys`. The caller reports the result after any wait for a slot."""
        return open_reservation(self._backend, check, keys)

    def create_reservation(self, result: CheckResult) -> Reservation:
        """Return a reservation for a `result` of `run_check`, to delay or adjust it."""
        return Reservation(self._backend, result)

    async def acquire(self, check: Check, keys: Keys, max_wait: float) -> Reservation:
        """Wait up to `max_wait` seconds for `check` to be admitted. The result may be a refusal."""
        reservation = await wait_for_admission(self._backend, check, keys, max_wait)
        self.report_result(reservation.result, reservation.latency)
        return reservation

    def peek(self, check: Check, keys: Keys) -> MaybeAwaitable[CheckResult]:
        """Return whether `check` would be admitted for `keys`, charging nothing."""
        return self._backend.failover.run_check(_get_peek_check(check), keys)

    def reset_counters(self, counters: Iterable[tuple[Policy, str]]) -> Awaitable[bool]:
        """Clear each key's counter in its policy, but keep concurrency slots.

        The result is false if the primary store could not be reached.
        """
        return self._backend.reset_counters(counters)

    async def read_usage(self, policies: Iterable[Policy], keys: Iterable[str]) -> list[Usage]:
        """Read each of `keys` in each of `policies` from the primary store.

        This charges nothing, and raises `StoreError` rather than use the fallback store.
        """
        distinct = {(policy.id, policy.limit): policy for policy in policies}.values()
        usages: list[Usage] = []
        for key, batch in product(keys, batched(distinct, _MAX_STEPS_PER_READ, strict=False)):
            check = Check([Step(policy, mode=StepMode.PEEK) for policy in batch])
            result = await self._backend.failover.run_on_primary(check, (key,) * len(batch))
            usages += map(Usage, batch, build_decision((result,)).parts, strict=True)
        return usages

    async def reset_usage(self, usages: Iterable[Usage]) -> list[Usage]:
        """Reset `usages` from `read_usage`, and return those cleared, or raise `StoreError`."""
        cleared = [usage for usage in usages if usage.in_use and not usage.policy.limit.holds_slot]
        for usage in cleared:
            if not await self.reset_counters([(usage.policy, usage.decision.key)]):
                outage = self._backend.failover.outage
                raise StoreError(str(outage.error) if outage else "the reset was not executed")
        return cleared

    def add_observer(self, observer: Observer) -> None:
        """Call `observer` with each later event."""
        self._observers.append(observer)
        self._bind_simple_check()

    def list_observers(self) -> list[Observer]:
        """Return the observers, in the order in which they are called."""
        return self._observers.copy()

    def get_prefix(self) -> str:
        """Return the text that starts every stored key."""
        return self._settings.prefix

    def get_outage_policy(self) -> OutagePolicy:
        """Return the value of `on_outage`."""
        return self._settings.on_outage

    def get_store_handle(self) -> StoreHandle:
        """Return the store, clock and outage state that checks use at present."""
        return self._backend.failover

    def copy_with_timeout(self, timeout: float) -> Engine:
        """Return an engine on the same store and clock, with a `timeout` in seconds."""
        settings = replace(self._settings, store=self._backend.failover.store, timeout=timeout)
        return Engine(settings, self._clock_function)

    async def _report_on_reply(
        self, pending: Awaitable[CheckResult], start_time: float, repeat: bool
    ) -> CheckResult:
        result = await pending
        notify_observers(self._observers, Decided(result, perf_counter() - start_time, repeat))
        return result

    def _create_backends(self) -> None:
        backend = Backend(self._settings, self._clock_function, self._observers)
        self._backends: dict[ClockFunction | None, Backend] = {None: backend}
        self._select_backend()

    def _select_backend(self) -> None:
        """Use the backend of the innermost isolation, and discard those of ended isolations."""
        backends, clock = self._backends, _isolation_clocks[-1]
        if clock not in backends:
            settings = replace(self._settings, store=MemoryStore())
            backends[clock] = Backend(settings, clock, self._observers)
        for ended in backends.keys() - _isolation_clocks:
            del backends[ended]
        self._backend = backends[clock]
        self._bind_simple_check()

    def _bind_simple_check(self) -> None:
        failover = self._backend.failover
        self.run_simple_check = self.run_check if self._observers else failover.run_check


@lru_cache(maxsize=4096)
def _get_peek_check(check: Check) -> Check:
    return Check([Step(step.policy, step.cost, StepMode.PEEK) for step in check.steps])


_engines: WeakSet[Engine] = WeakSet()
_isolation_clocks: list[ClockFunction | None] = [None]


@contextmanager
def isolate_engines(clock: ClockFunction) -> Generator[None]:
    """Give every engine, including those created later, an empty memory store on `clock`."""
    _isolation_clocks.append(clock)
    try:
        for engine in _engines:
            engine._select_backend()
        yield
    finally:
        _isolation_clocks.remove(clock)
        for engine in _engines:
            engine._select_backend()


@call_after_fork
def _recreate_backends() -> None:
    # The child may be a server's worker although its parent was not, and no probe runs in it.
    for engine in _engines:
        engine._create_backends()
