"""Applies matched rules to a request. The middleware, decorator and dependency all call this."""

from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

from starlette.types import Scope

from ratelimit_asgi.core.check import Check
from ratelimit_asgi.core.engine import Engine
from ratelimit_asgi.core.reservation import Reservation
from ratelimit_asgi.core.result import CheckResult
from ratelimit_asgi.keys.addresses import NetworkSet, pack_address
from ratelimit_asgi.keys.proxies import TrustedProxies
from ratelimit_asgi.rules.binding import BoundRule, bind_rules
from ratelimit_asgi.rules.options import RequestFunction
from ratelimit_asgi.rules.rule import Rule
from ratelimit_asgi.rules.rule_set import RuleMatch
from ratelimit_asgi.stores.steps import Keys

from .context import RequestContext
from .cors import is_preflight
from .delay import RequestInput, delay_request
from .resolver import NO_INJECTED_VALUES, InjectedValues, resolve_request
from .responses import RefusalResponder

type Admission = bool | Awaitable[bool | CheckResult]
"""Whether a request is admitted or, if that is pending, an awaitable for `Enforcer.resume`."""


@dataclass(slots=True, eq=False)
class Enforcer:
    """One limiter's engine and HTTP options. `Limiter` describes the options."""

    engine: Engine
    default_key: RequestFunction[object]
    proxies: TrustedProxies
    allowed_networks: NetworkSet | None
    allow_functions: Sequence[RequestFunction[object]]
    responder: RefusalResponder
    enabled: bool

    def bind_rules(
        self, located_rules: Sequence[tuple[Rule, str]], used_names: Counter[str]
    ) -> list[BoundRule]:
        """Bind each rule, at its location, to this limiter's default key and prefix."""
        prefix = self.engine.get_prefix()
        return bind_rules(located_rules, self.default_key, prefix, used_names, self.allow_functions)

    def enforce(
        self,
        match: RuleMatch,
        context: RequestContext,
        scope: Scope,
        request_input: RequestInput,
        injected: InjectedValues = NO_INJECTED_VALUES,
    ) -> Admission:
        """Charge the request `scope` under `match`, and return whether it is admitted.

        The result is added to `context`. This returns an awaitable only if it must wait: for a
        user's function, a remote store or a queue. The caller awaits that and passes the value to
        `resume`, until it has a bool; a coroutine here would cost 5% of a check on Redis.
        """
        if not self.enabled or (scope.get("method") == "OPTIONS" and is_preflight(scope)):
            return True
        if self.allowed_networks is not None and self._is_in_allowed_network(scope):
            return True
        if (check := match.check) is None:
            if not match.rules:
                return True
            return self._resolve_and_enforce(match, context, scope, request_input, injected)

        engine = self.engine
        if not context.results and (key_function := match.single_key_function) is not None:
            # The usual case: the request's first check, with one key, and no slot or ban.
            result = engine.run_simple_check(check, (key_function.read_key(scope, self.proxies),))
        else:
            keys = match.read_keys(scope, self.proxies)
            # Observers count a request once, so they are told if this engine has seen it.
            repeat = bool(context.results) and getattr(context, "engine", None) is engine
            if check.slot_indexes:
                return self._acquire_slots(check, keys, context, request_input, repeat)
            result = engine.run_check(check, keys, repeat)
        context.engine = engine
        if not isinstance(result, CheckResult):
            return result
        if result.needs_reservation:
            return self.resume(result, context, request_input)
        context.results += (result,)
        return result.allowed

    def resume(
        self, value: bool | CheckResult, context: RequestContext, request_input: RequestInput
    ) -> Admission:
        """Continue `enforce` with the `value` of the awaitable that it, or this, returned."""
        if not isinstance(value, CheckResult):
            return value
        if value.needs_reservation:
            reservation = self.engine.create_reservation(value)
            return _wait_and_add_reservation(reservation, context, request_input)
        context.results += (value,)
        return value.allowed

    def _is_in_allowed_network(self, scope: Scope) -> bool:
        return pack_address(self.proxies.get_client_host(scope)) in (self.allowed_networks or ())

    async def _resolve_and_enforce(
        self,
        match: RuleMatch,
        context: RequestContext,
        scope: Scope,
        request_input: RequestInput,
        injected: InjectedValues,
    ) -> bool | CheckResult:
        resolved = await resolve_request(
            match, context, scope, request_input, self.proxies, injected
        )
        if resolved is None:
            return True
        admitted = self.enforce(resolved, context, scope, request_input)
        return admitted if isinstance(admitted, bool) else await admitted

    async def _acquire_slots(
        self,
        check: Check,
        keys: Keys,
        context: RequestContext,
        request_input: RequestInput,
        repeat: bool,
    ) -> bool:
        context.engine = self.engine
        reservation = await self.engine.open_reservation(check, keys)
        admitted = await _wait_and_add_reservation(reservation, context, request_input)
        # The wait for a slot can end in a refusal, so observers are notified after it.
        self.engine.report_result(reservation.result, reservation.latency, repeat)
        return admitted


async def _wait_and_add_reservation(
    reservation: Reservation, context: RequestContext, request_input: RequestInput
) -> bool:
    """Wait out `reservation`'s delay. If it is still admitted, leave it for `context` to finish."""
    if reservation.result.delay:
        await delay_request(reservation, context, request_input)
    context.results += (reservation.result,)
    if reservation.result.allowed:
        context.reservations += (reservation,)
        context.watch_exit()
    return reservation.result.allowed
