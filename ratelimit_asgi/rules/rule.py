"""A limit with its options, validated where it is written."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Never, TypedDict, cast

from ratelimit_asgi._support.validation import require_bool
from ratelimit_asgi.algorithms import Algorithm, Ban, Limit, parse_limits
from ratelimit_asgi.algorithms.rates import require_cost
from ratelimit_asgi.errors import ConfigError

from .methods import WEBSOCKET, parse_methods
from .options import (
    Depends,
    RequestFunction,
    reject_unknown_options,
    require_callable,
    require_name,
)
from .paths import PathPattern

type RuleLimit = Limit | RequestFunction[Limit | None] | Depends


@dataclass(frozen=True, eq=False)
class Dependency:
    """A rule's `option` whose value FastAPI computes from `depends` for each request."""

    option: str
    depends: Depends


type Provider = RequestFunction[object] | Dependency
"""The source of an option's value, where that depends on the request."""


class RuleOptions(TypedDict, total=False):
    """The options that `Rule`, `limiter.limit` and `limiter.depends` share."""

    key: RequestFunction[object] | Depends | None
    cost: int | RequestFunction[int] | Depends | None
    name: str | None
    when: RequestFunction[object] | None
    count_if: Callable[[int], object] | None
    ban: str | timedelta | None
    shadow: bool


class Rule:
    """A limit, and the requests that it counts. Functions take the connection, and may be async.

    limit     a limit, or a function that returns one (or `None` for unlimited)
    key       a function that returns the client to count; by default the limiter's
    cost      the units that a request uses: an integer or a function; by default 1
    name      rules and direct calls with the same name share their counters
    when      a function; the rule applies only if it returns true
    count_if  a function of the response's status; the hit is refunded if it returns false
    ban       how long a key stays refused after this rule refuses it, such as "15 minutes"
    shadow    count and report, but never refuse, delay or add headers
    path      a template such as "/users/{id}", or "/api/*" for a subtree
    methods   such as ["POST"]; GET also matches HEAD and WebSocket handshakes
    """

    def __init__(
        self,
        limit: RuleLimit,
        *,
        key: RequestFunction[object] | Depends | None = None,
        cost: int | RequestFunction[int] | Depends | None = None,
        name: str | None = None,
        when: RequestFunction[object] | None = None,
        count_if: Callable[[int], object] | None = None,
        ban: str | timedelta | None = None,
        shadow: bool = False,
        path: str | None = None,
        methods: str | Iterable[str] | None = None,
        **unknown: Never,
    ) -> None:
        reject_unknown_options(unknown, Rule)
        self.limit_provider = _build_provider(limit, "limit") if _is_computed(limit) else None
        self.limits: tuple[Algorithm, ...] = ()
        """The constant limits. Empty if `limit_provider` computes them."""
        if self.limit_provider is None:
            self.limits = parse_limits(cast(Limit, limit))
        self.key_provider = None if key is None else _build_provider(key, "key")
        self.cost_provider = _build_provider(cost, "cost") if _is_computed(cost) else None
        self.cost = 1 if cost is None or self.cost_provider is not None else require_cost(cost)
        """The constant cost. It does not apply if there is a `cost_provider`."""
        self.metered = cost is not None
        """Whether the rule sets a cost, which `Charge.settle` may correct."""
        self.name = None if name is None else require_name(name)
        self.when = None if when is None else require_callable(when, "when")
        self.count_if = (
            None if count_if is None else require_callable(count_if, "count_if", "status")
        )
        self.ban = None if ban is None else Ban(ban)
        self.shadow = require_bool(shadow, "shadow")
        self.path = None if path is None else PathPattern(path)
        self.methods = None if methods is None else parse_methods(methods)
        only_holds_slots = self.limits and all(limit.holds_slot for limit in self.limits)
        if only_holds_slots and (self.metered or self.count_if):
            raise ConfigError(
                "cost and count_if cannot apply to a Concurrency, which assigns each request one "
                "slot and always releases it; put them on a rule with a rate"
            )

    def matches_method(self, method: str) -> bool:
        """Return whether the rule applies to `method`, a result of `normalize_method`."""
        if self.methods is None or method in self.methods:
            return True
        return method == WEBSOCKET and "GET" in self.methods

    def list_dependencies(self) -> list[Dependency]:
        """Return the options that were given as `Depends(...)`."""
        providers = self.limit_provider, self.key_provider, self.cost_provider
        return [provider for provider in providers if isinstance(provider, Dependency)]


def build_rules(
    arguments: Sequence[RuleLimit | Rule | Sequence[Rule]], options: RuleOptions
) -> list[Rule]:
    """Return the rules for a call of `limit` or `depends`: a limit with `options`, or `Rule`s."""
    items: list[object] = []
    for argument in arguments:
        items += argument if isinstance(argument, list | tuple) else [argument]
    rules = [item for item in items if isinstance(item, Rule)]
    if rules and (options or len(rules) < len(items)):
        raise ConfigError("give either a limit and its options, or Rules that each have their own")
    if misplaced := options.keys() & {"path", "methods"}:
        raise ConfigError(f"{misplaced.pop()} is an option of Rule; give Rule(limit, ...) here")
    return rules or [Rule(cast(RuleLimit, items[0] if len(items) == 1 else items), **options)]


def _is_computed(value: object) -> bool:
    return callable(value) or isinstance(value, Depends)


def _build_provider(value: object, option: str) -> Provider:
    if isinstance(value, Depends):
        return Dependency(option, value)
    return require_callable(value, option)
