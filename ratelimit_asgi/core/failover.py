"""Runs checks on the primary store, and on a fallback store during an outage."""

import asyncio
import logging
import math
import threading
import time
import weakref
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ratelimit_asgi._support.background import run_in_background
from ratelimit_asgi._support.logger import logger
from ratelimit_asgi.algorithms import SECOND, FixedWindow, Outcome
from ratelimit_asgi.errors import CheckExecutionError, StoreAccessError, StoreError
from ratelimit_asgi.stores import MemoryStore, SharedStore, Store
from ratelimit_asgi.stores.base import Reply, Runner
from ratelimit_asgi.stores.steps import Keys, Policy, Step, StepMode, compute_digest
from ratelimit_asgi.stores.workers import get_run_directory

from .check import Check, StoreTarget
from .clock import Clock
from .events import Observer, Outage, Recovery, notify_observers
from .refusal_cache import RefusalCache
from .result import CheckResult, MaybeAwaitable, Source

type OutagePolicy = Literal["local", "allow", "refuse"]

OUTAGE_BEHAVIOURS = frozendict(
    local="limiting on this host alone",
    allow="admitting every request",
    refuse="responding with 503",
)
_PROBE_INTERVAL_SECONDS = 0.5
_ERROR_LOG_INTERVAL_SECONDS = 60
# A module global loads faster than an enum member.
_STORE = Source.STORE


@dataclass(frozen=True)
class StoreSettings:
    """The options of a `Limiter` that concern its store. `timeout` is in seconds."""

    store: Store | None
    """`None` selects the default store."""
    prefix: str
    on_outage: OutagePolicy
    timeout: float


class Failover:
    """A `CheckRunner` that turns each `StoreError` into a result, as `settings.on_outage` says.

    After a failure it sends no checks to the primary store until a background probe succeeds.
    A remote store's refusals are cached. `observers` receive the `Outage` and `Recovery` events.
    """

    def __init__(self, settings: StoreSettings, clock: Clock, observers: list[Observer]) -> None:
        self.clock = clock
        self.outage: Outage | None = None
        """The current outage, if any."""
        self.has_used_fallback = False
        self._settings = settings
        self._observers = observers
        self._lock = threading.RLock()
        self._store: Store | None = None
        self._run_store: Runner = self._open_store_and_run
        self._refusals = RefusalCache()
        self._memory_store = MemoryStore()
        self._last_error_log_time = -math.inf

    @property
    def store(self) -> Store:
        """The primary store. It is chosen at first use, as a server may fork after the import."""
        with self._lock:
            if self._store is None:
                supplied_store = self._settings.store
                self._store = self._host_store if supplied_store is None else supplied_store
                self._run_store = self._create_runner(self._store)
                logger.info("Counting requests in %s.", self._store)
            return self._store

    def run_check(self, check: Check, keys: Keys) -> MaybeAwaitable[CheckResult]:
        """Decide `check` for `keys` on the primary store or, if that fails, on the fallback."""
        if self._refusals and (
            refusal := self._refusals.get_refusal(check, keys, self.clock.get_time())
        ):
            return refusal
        if self.outage is not None:
            return self.run_on_fallback(check, keys)
        try:
            reply = self._run_store(check.steps, keys, None)
        except StoreError as error:
            return self._fail_over(error, check, keys)
        if isinstance(reply, list):
            return CheckResult(check, keys, reply, _STORE)
        return self._receive_reply(reply, check, keys)

    async def run_on_primary(self, check: Check, keys: Keys) -> CheckResult:
        """Decide `check` on the primary store, even during an outage, or raise `StoreError`."""
        reply = self._run_store(check.steps, keys, None)
        return CheckResult(check, keys, reply if isinstance(reply, list) else await reply, _STORE)

    def run_on_fallback(self, check: Check, keys: Keys) -> CheckResult:
        """Decide `check` without the primary store, as `on_outage` says."""
        steps, on_outage, now = check.steps, self._settings.on_outage, self.clock.get_time()
        if not check.enforced_indexes:
            self._refusals.invalidate(check, keys)
        outcomes: list[Outcome]
        if on_outage == "refuse" or check.target is StoreTarget.PRIMARY:
            outcomes = [(SECOND, 0, SECOND, now + SECOND, now, 0)] * len(steps)
            return CheckResult(check, keys, outcomes, Source.UNAVAILABLE)
        if on_outage == "allow":
            outcomes = [(0, step.policy.limit.capacity, 0, now, now, 0) for step in steps]
        else:
            # Its counters outlast the outage, or a flapping store would reset them each time.
            self.has_used_fallback = True
            manual_time = now if self.clock.is_manual else None
            try:
                outcomes = self._host_store.run(steps, keys, manual_time)
            except StoreError:
                outcomes = self._memory_store.run(steps, keys, manual_time)
        return CheckResult(check, keys, outcomes, Source.FALLBACK)

    async def _receive_reply(
        self, reply: Awaitable[list[Outcome]], check: Check, keys: Keys
    ) -> CheckResult:
        # A manual clock may be advanced while the check is in flight.
        sent_time = self.clock.get_time() if self.clock.is_manual else None
        try:
            result = CheckResult(check, keys, await reply, _STORE)
        except StoreError as error:
            return self._fail_over(error, check, keys)
        if not result.allowed:
            self._refusals.put_refusal(result, sent_time or self.clock.get_time())
        elif self._refusals:
            self._refusals.invalidate(check, keys)
        return result

    def _fail_over(self, error: StoreError, check: Check, keys: Keys) -> CheckResult:
        if not isinstance(error, CheckExecutionError):
            self._start_outage(error, keys)
        elif time.monotonic() - self._last_error_log_time > _ERROR_LOG_INTERVAL_SECONDS:
            self._last_error_log_time = time.monotonic()
            logger.error("%s failed to execute a check: %s", self.store, error)
        return self.run_on_fallback(check, keys)

    def _start_outage(self, error: StoreError, keys: Keys) -> None:
        with self._lock:
            if self.outage is not None:
                return
            # A copy of the error, as its traceback would keep the request alive.
            self.outage = outage = Outage(str(self.store), type(error)(*error.args))
        logger.log(
            logging.ERROR if isinstance(error, StoreAccessError) else logging.WARNING,
            "Cannot use %s (%s); %s until it recovers.",
            *(outage.store, error, OUTAGE_BEHAVIOURS[self._settings.on_outage]),
        )
        notify_observers(self._observers, outage)
        # On a cluster, the keys of the failed check route the probe to the failed shard.
        run_in_background(self._probe_until_recovery(weakref.ref(self), [*set(keys)]))

    @staticmethod
    async def _probe_until_recovery(reference: weakref.ref[Failover], keys: Keys) -> None:
        start_time = time.monotonic()
        while True:
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            failover = reference()
            if failover is None:
                return
            if await failover._probe_store(keys):
                failover._end_outage(time.monotonic() - start_time)
                return
            del failover  # The probe must not keep a discarded limiter alive.

    async def _probe_store(self, keys: Keys) -> bool:
        # The probe writes, because a full or read-only server still responds to a ping.
        policy = Policy(FixedWindow("1/second"), "outage-probe", self._settings.prefix)
        try:
            await self.run_on_primary(Check([Step(policy, mode=StepMode.FORCE)] * len(keys)), keys)
        except StoreError:
            return False
        except Exception:
            # Only a StoreError is an outage, so requests return to the store.
            logger.exception("%s raised an error that is not a StoreError.", self.store)
        return True

    def _end_outage(self, seconds: float) -> None:
        recovery = Recovery(str(self.store), seconds)
        # The lock keeps the next `Outage` event from preceding this event.
        with self._lock:
            self.outage = None
            logger.warning("%s recovered after %.1f s.", recovery.store, recovery.seconds)
            notify_observers(self._observers, recovery)

    def _create_runner(self, store: Store) -> Runner:
        run, clock = store.create_runner(self._settings.timeout), self.clock
        if clock.is_manual:
            return lambda steps, keys, _: run(steps, keys, clock.get_time())
        return run

    def _open_store_and_run(self, steps: tuple[Step, ...], keys: Keys, now: int | None) -> Reply:
        return self._create_runner(self.store)(steps, keys, now)

    @cached_property
    def _host_store(self) -> MemoryStore | SharedStore:
        """The store that this server's workers share: the default store, or the fallback."""
        try:
            directory = get_run_directory()
        except StoreError as error:
            logger.error("Each worker counts separately, so limits are too high: %s", error)
            directory = None
        if directory is None:
            return self._memory_store
        if self._settings.store is not None:
            # Limiters on different stores share no counters, so their fallbacks must not either.
            directory /= compute_digest(str(self._settings.store).encode())
        return SharedStore(directory)
