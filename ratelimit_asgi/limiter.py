"""The object that users hold: settings, direct calls, the decorator and the dependency."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec
from inspect import iscoroutinefunction
from typing import Any, Never, Unpack, cast

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp

from ratelimit_asgi import keys
from ratelimit_asgi._support.introspection import get_caller_location
from ratelimit_asgi._support.validation import ensure_list, require_bool, require_seconds
from ratelimit_asgi.algorithms import Algorithm, Ban, Limit, parse_limits
from ratelimit_asgi.algorithms.rates import require_cost
from ratelimit_asgi.asgi.acquire import AcquireContext
from ratelimit_asgi.asgi.decorator import decorate_endpoint
from ratelimit_asgi.asgi.dependency import build_dependency
from ratelimit_asgi.asgi.enforcer import Enforcer
from ratelimit_asgi.asgi.responses import RefusalHandler, RefusalResponder
from ratelimit_asgi.asgi.route_rules import RouteRules
from ratelimit_asgi.core.check import Check, ResolvedRule, build_check
from ratelimit_asgi.core.clock import ClockFunction
from ratelimit_asgi.core.decision import Decision, build_decision
from ratelimit_asgi.core.engine import Engine
from ratelimit_asgi.core.events import Observer
from ratelimit_asgi.core.failover import OUTAGE_BEHAVIOURS, OutagePolicy, StoreSettings
from ratelimit_asgi.core.result import CheckResult
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.keys.addresses import NetworkSet
from ratelimit_asgi.keys.encoding import encode_key
from ratelimit_asgi.keys.proxies import TrustedProxies
from ratelimit_asgi.rules.binding import get_policy
from ratelimit_asgi.rules.options import (
    RequestFunction,
    reject_unknown_options,
    require_callable,
    require_name,
)
from ratelimit_asgi.rules.rule import Rule, RuleLimit, RuleOptions, build_rules
from ratelimit_asgi.stores import Store
from ratelimit_asgi.stores.steps import Keys, compute_digest
from ratelimit_asgi.stores.urls import open_store
lazy from ratelimit_asgi.inspection.openapi import document_app

_limiter_counts_by_location: Counter[str] = Counter()


class Limiter:
    """Counts requests in one store. It needs no start-up, and works in any event loop or thread.

    store            a URL or a `Store`; by default memory, shared among a server's workers
    prefix           starts every stored key, to separate apps that share a store
    key              the key function of rules that have none
    trusted_proxies  the networks of the proxies in front of the app, or their number
    allow            client networks, or functions of the connection, that no rule limits
    on_outage        "local" (continue limiting on this host), "allow" or "refuse" (503)
    timeout          the seconds without a response from the store that count as an outage
    clock            returns Unix seconds, overriding the store's clock; for tests
    on_refusal       takes the connection and the `Decision`, and may return a response
    documentation    a link for the body of each refusal
    jitter           the maximum number of random seconds added to each `Retry-After`
    enabled          if false, nothing is counted or refused
    """

    def __init__(
        self,
        store: str | Store | None = None,
        *,
        prefix: str = "ratelimit",
        key: RequestFunction[object] = keys.user_or_ip,
        trusted_proxies: int | str | Iterable[object] = (),
        allow: str | Iterable[object] = (),
        on_outage: OutagePolicy = "local",
        timeout: float = 0.25,
        clock: ClockFunction | None = None,
        on_refusal: RefusalHandler | None = None,
        documentation: str | None = None,
        jitter: float = 0,
        enabled: bool = True,
        **unknown: Never,
    ) -> None:
        reject_unknown_options(unknown, Limiter)
        supplied_store, prefix = _resolve_store(store), _require_prefix(prefix)
        if supplied_store is None:
            prefix += self._build_prefix_suffix()
        settings = StoreSettings(
            supplied_store,
            prefix,
            _require_outage_policy(on_outage),
            require_seconds(timeout, "timeout", positive=True, finite=True),
        )
        if clock is not None and not callable(clock):
            raise ConfigError(
                f"clock must be a ManualClock or a function such as time.time, got {clock!r}"
            )
        if not isinstance(documentation, str | None):
            raise ConfigError(f"documentation must be a link as a string, got {documentation!r}")
        if on_refusal is not None:
            require_callable(on_refusal, "on_refusal", "connection", "decision")
        allowed = ensure_list(allow)
        self._prefix = prefix
        self.engine = Engine(settings, clock)
        self.enforcer = Enforcer(
            engine=self.engine,
            default_key=require_callable(key, "key"),
            proxies=TrustedProxies(trusted_proxies),
            allowed_networks=(
                NetworkSet([item for item in allowed if not callable(item)], "allow") or None
            ),
            allow_functions=[require_callable(item, "allow") for item in allowed if callable(item)],
            responder=RefusalResponder(
                on_refusal, documentation, require_seconds(jitter, "jitter", finite=True)
            ),
            enabled=require_bool(enabled, "enabled"),
        )

    @property
    def enabled(self) -> bool:
        """Whether requests are counted. It may be assigned at any time."""
        return self.enforcer.enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self.enforcer.enabled = require_bool(enabled, "enabled")

    def limit[E: Callable[..., object]](
        self, limit: RuleLimit | Rule | Sequence[Rule], *more: Rule, **options: Unpack[RuleOptions]
    ) -> Callable[[E], E]:
        """Return a decorator for an endpoint, to be written below the route's decorator.

        It takes a `limit` with the `options` of `Rule`, or one or more `Rule`s.
        """
        rules = build_rules([limit, *more], options)
        return cast(Callable[[E], E], partial(decorate_endpoint, self.enforcer, rules))

    def depends(
        self, limit: RuleLimit | Rule | Sequence[Rule], *more: Rule, **options: Unpack[RuleOptions]
    ) -> Any:
        """Return a FastAPI dependency whose value is the `Charge`. Arguments are as for `limit`."""
        if not find_spec("fastapi"):
            raise ConfigError("depends() needs FastAPI: pip install fastapi, or use @limiter.limit")
        return build_dependency(RouteRules(self.enforcer, build_rules([limit, *more], options)))

    async def hit(
        self, limit: Limit | None, key: object, cost: int = 1, name: str | None = None
    ) -> Decision:
        """Charge `key` `cost` units under `limit` (`None` is unlimited), if that many remain.

        Calls and rules with the same `name` share counters. This never waits, so the caller must
        honour the decision's `delay`.
        """
        check, keys = self._prepare_check(limit, key, cost, name)
        if check.slot_indexes:
            raise ConfigError(
                "hit() would never release a Concurrency's slot; "
                "use `async with limiter.acquire(...)`"
            )
        if not (self.enforcer.enabled and keys):
            return build_decision(())
        result = self.engine.run_simple_check(check, keys)
        return build_decision((result if isinstance(result, CheckResult) else await result,))

    async def peek(self, limit: Limit | None, key: object, name: str | None = None) -> Decision:
        """Return the usage of `key`, charging nothing. `allowed` is for one more hit."""
        check, keys = self._prepare_check(limit, key, 1, name)
        if not (self.enforcer.enabled and keys):
            return build_decision(())
        result = self.engine.peek(check, keys)
        return build_decision((result if isinstance(result, CheckResult) else await result,))

    async def reset(self, limit: Limit | None, key: object, name: str | None = None) -> None:
        """Clear the counters of `key` under `limit` and `name`. Concurrency slots are kept."""
        check, keys = self._prepare_check(limit, key, 1, name)
        if self.enforcer.enabled:
            await self.engine.reset_counters([(step.policy, keys[0]) for step in check.steps])

    async def unban(self, key: object, name: str) -> None:
        """Remove the ban that the rule called `name` put on `key`. Its counters are kept."""
        await self.reset(Ban("1 second"), key, require_name(name))

    def acquire(
        self,
        limit: Limit | None,
        key: object = keys.everyone,
        cost: int = 1,
        name: str | None = None,
        max_wait: float | None = None,
    ) -> AcquireContext:
        """Return a context manager, for `async with` or `with`, that waits until `key` is admitted.

        It raises `RateLimitExceeded` if the wait would exceed `max_wait` seconds (`None` for no
        maximum), or if a `Concurrency`'s queue is full. Other arguments are as for `hit`.
        """
        max_wait = math.inf if max_wait is None else require_seconds(max_wait, "max_wait")
        return AcquireContext(self.enforcer, *self._prepare_check(limit, key, cost, name), max_wait)

    def address(self, connection: HTTPConnection) -> str:
        """Return the address of `connection`'s client, behind the trusted proxies."""
        return self.enforcer.proxies.get_client_address(connection.scope)

    def observe[O: Observer](self, observer: O) -> O:
        """Call `observer` with each `Decided`, `Outage` and `Recovery` event, and return it."""
        if iscoroutinefunction(require_callable(observer, "observer", "event")):
            raise ConfigError("an observer runs inside the request; give a synchronous function")
        self.engine.add_observer(observer)
        return observer

    def document(self, app: ASGIApp) -> None:
        """Add the 429 and the limit headers to the OpenAPI schema of `app`'s limited routes."""
        document_app(app)

    def _prepare_check(
        self, limit: Limit | None, key: object, cost: int, name: str | None
    ) -> tuple[Check, Keys]:
        # A string is hashable as it is, so a cache hit needs no parsing.
        limits = limit if type(limit) is str or limit is None else parse_limits(limit)
        name = None if name is None else require_name(name)
        check = _get_direct_check(limits, require_cost(cost), name, self._prefix)
        return check, (encode_key(key, self.enforcer.proxies),) * len(check.steps)

    def _build_prefix_suffix(self) -> str:
        """Return what separates limiters in the default store, identically in every worker."""
        location = get_caller_location(excluded_file=__file__)
        _limiter_counts_by_location[location] += 1
        identity = f"{location}:{_limiter_counts_by_location[location]}"
        return f":{compute_digest(identity.encode(errors='replace'), 6)}"


class DefaultLimiter(Limiter):
    """The limiter of a middleware that was given none."""

    def __init__(self) -> None:
        super().__init__(prefix="middleware")

    def _build_prefix_suffix(self) -> str:
        # Starlette builds a mounted app's middleware at its first request, so in no fixed order.
        return ""


@lru_cache(maxsize=4096)
def _get_direct_check(
    limit: str | tuple[Algorithm, ...] | None, cost: int, name: str | None, prefix: str
) -> Check:
    limits = () if limit is None else parse_limits(limit)
    policies = [get_policy(algorithm, name or algorithm.label, prefix) for algorithm in limits]
    return build_check([ResolvedRule(tuple(policies), cost)])


def _resolve_store(store: object) -> Store | None:
    if store is None or isinstance(store, Store):
        return store
    if isinstance(store, str):
        # An empty environment variable means the same as an unset one.
        return open_store(store) if store.strip() else None
    raise ConfigError(
        f"store is a {type(store).__name__}; give a URL such as 'redis://localhost:6379', "
        "or a Store such as RedisStore(client)"
    )


def _require_prefix(prefix: object) -> str:
    if not (isinstance(prefix, str) and re.fullmatch(r"\s*[\w.:/@-]{1,64}\s*", prefix, re.ASCII)):
        raise ConfigError(
            "prefix must be up to 64 letters, digits and . : / @ - _, such as 'shop', "
            f"got {prefix!r}"
        )
    return prefix.strip()


def _require_outage_policy(on_outage: object) -> OutagePolicy:
    policy = str(on_outage).strip().lower()
    if policy not in OUTAGE_BEHAVIOURS:
        raise ConfigError(f"on_outage must be 'local', 'allow' or 'refuse', got {on_outage!r}")
    return cast(OutagePolicy, policy)
