"""Lists the rules that apply to each route of an app, without sending it a request."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.routing import Router, WebSocketRoute

from ratelimit_asgi.asgi.decorator_order import list_wrapping_rules
from ratelimit_asgi.asgi.enforcer import Enforcer
from ratelimit_asgi.asgi.route_rules import list_route_rules
from ratelimit_asgi.asgi.routes import RouteInfo, iterate_routes, iterate_wrapped_apps
from ratelimit_asgi.rules.binding import BoundRule
from ratelimit_asgi.rules.methods import METHODS, WEBSOCKET, normalize_method
from ratelimit_asgi.rules.rule import Dependency, Rule
from ratelimit_asgi.rules.rule_set import RuleSet

from .sample_paths import build_sample_paths, matches_sample, matches_template

type Status = Literal["limited", "partly limited", "exempt", "unlimited"]

ANY_METHOD = "*"


@runtime_checkable
class _Middleware(Protocol):
    """`RateLimitMiddleware`, which is in a higher layer."""

    enforcer: Enforcer

    def build_rule_set(self, mount_label: str, used_names: Counter[str]) -> RuleSet: ...


@dataclass(frozen=True)
class AttachedRule:
    """The rule `bound`, which `enforcer` applies in a middleware or on a route."""

    bound: BoundRule
    enforcer: Enforcer
    is_middleware: bool

    @property
    def rule(self) -> Rule:
        """The rule as the user wrote it."""
        return self.bound.rule

    @property
    def key(self) -> object:
        """The rule's key option: a built-in key function, a user's function or a `Depends`."""
        provider = self.bound.key_provider
        return provider.depends if isinstance(provider, Dependency) else provider


@dataclass(frozen=True)
class RouteEntry:
    """One `method` of one `route`, or a mounted app that exposes no routes."""

    route: RouteInfo | None
    """`None` for an entire app that exposes no routes."""
    method: str
    coverage: dict[AttachedRule, bool]
    """The rules in execution order, each with whether it matches all requests or only some."""
    status: Status

    @property
    def template(self) -> str:
        """The host and path template, ending in `/*` for a mounted app."""
        if self.route is None:
            return "/*"
        return self.route.template + ("/*" if self.route.is_mount else "")

    @property
    def enforced_rules(self) -> list[AttachedRule]:
        """The rules that can refuse a request."""
        return [attached for attached in self.coverage if not attached.rule.shadow]


class _Stage(NamedTuple):
    """A `rule_set` on a request's way to its route. It sees the path below `depth` segments."""

    rule_set: RuleSet
    enforcer: Enforcer
    depth: int
    is_middleware: bool

    def attach(self, rules: Iterable[BoundRule]) -> list[AttachedRule]:
        return [AttachedRule(bound, self.enforcer, self.is_middleware) for bound in rules]


class _SampleResult(NamedTuple):
    """The `rules` that match one sample request, and whether a middleware exempts its path."""

    rules: list[AttachedRule]
    is_exempt: bool


class RouteInventory:
    """The routes of `app`, each with the rules that its requests match."""

    def __init__(self, app: object) -> None:
        self.entries: list[RouteEntry] = []
        self.rules: list[AttachedRule] = []
        """Every rule of every middleware and route."""
        self._app = app
        self._declared_rules: dict[Rule, None] = {}
        self._middlewares_by_app_id: dict[int, list[_Middleware]] = {}
        self._rule_sets_by_middleware_id: dict[int, RuleSet] = {}
        self._used_names_by_middleware_id: dict[int, Counter[str]] = {}
        self._earlier_routes: list[tuple[RouteInfo, list[str]]] = []
        routes = list(iterate_routes(app))
        parents = {mount for route in routes for mount in route.mounts}
        leaves: list[RouteInfo | None] = [route for route in routes if route not in parents]
        for route in leaves or [None]:
            self._add_route(route)
        matched = {attached.rule for entry in self.entries for attached in entry.coverage}
        declared = dict.fromkeys(attached.rule for attached in self.rules) | self._declared_rules
        self.unmatched_rules = [rule for rule in declared if rule not in matched]
        """The rules whose path and methods match no route."""

    def list_bypassed_rules(self, entry: RouteEntry) -> list[Rule]:
        """Return the rules of a decorator that wraps `entry`'s endpoint, but that no route serves.

        This is what `@limiter.limit` above the route's decorator leaves behind.
        """
        rules = list_wrapping_rules(entry.route.endpoint) if entry.route else []
        return [rule for rule in rules if rule not in self._declared_rules]

    def _add_route(self, route: RouteInfo | None) -> None:
        middleware_stages = self._list_middleware_stages(route)
        for listed_method, methods in _group_methods(route).items():
            stages = {
                method: [*middleware_stages, *self._list_route_stages(route, listed_method, method)]
                for method in methods
            }
            all_stages = [*dict.fromkeys(stage for group in stages.values() for stage in group)]
            patterns = [
                (pattern, stage.depth)
                for stage in all_stages
                for pattern in stage.rule_set.patterns
            ]
            samples = [
                _match_stages(stages[method], method, path)
                for index, path in enumerate(build_sample_paths(_get_template(route), patterns))
                for method in methods
                if not (index and self._is_served_earlier(route, method, path))
            ]
            match_counts = Counter(attached for sample in samples for attached in sample.rules)
            coverage = {
                attached: match_counts[attached] == len(samples)
                for stage in all_stages
                for attached in stage.attach(stage.rule_set.rules)
                if match_counts[attached]
            }
            self.entries.append(RouteEntry(route, listed_method, coverage, _get_status(samples)))
            if route:
                self._earlier_routes.append((route, methods))

    def _is_served_earlier(self, route: RouteInfo | None, method: str, path: str) -> bool:
        return any(
            method in methods
            and earlier.host in (None, route and route.host)
            and matches_template(_get_template(earlier), path)
            for earlier, methods in self._earlier_routes
        )

    def _list_route_stages(
        self, route: RouteInfo | None, listed_method: str, method: str
    ) -> list[_Stage]:
        if route is None:
            return []
        depth = route.mounts[-1].path.count("/") if route.mounts else 0
        stages = []
        for route_rules in list_route_rules(route.route, listed_method):
            rule_set = route_rules.build_rule_set(route, method)
            stages.append(stage := _Stage(rule_set, route_rules.enforcer, depth, False))
            self.rules += stage.attach(rule_set.rules)
            self._declared_rules |= dict.fromkeys(route_rules.rules)
        return stages

    def _list_middleware_stages(self, route: RouteInfo | None) -> list[_Stage]:
        """Return the middleware of the app, of each mount above `route`, and of `route` itself."""
        apps, depth = [(self._app, "", 0)], 0
        for parent in (*route.mounts, route) if route else ():
            depth = parent.path.count("/") if parent.is_mount else depth
            apps.append((parent.app, parent.label, depth))
        stages: list[_Stage] = []
        used_names = Counter[str]()
        for app, label, depth in apps:
            if id(app) not in self._middlewares_by_app_id:
                self._middlewares_by_app_id[id(app)] = list(_iterate_middlewares(app))
            for middleware in self._middlewares_by_app_id[id(app)]:
                # All the middlewares inside the outermost one share its numbering of names.
                if not stages:
                    used_names = self._used_names_by_middleware_id.setdefault(
                        id(middleware), used_names
                    )
                is_new = id(middleware) not in self._rule_sets_by_middleware_id
                if is_new:
                    rule_set = middleware.build_rule_set(label, used_names)
                    self._rule_sets_by_middleware_id[id(middleware)] = rule_set
                rule_set = self._rule_sets_by_middleware_id[id(middleware)]
                stages.append(stage := _Stage(rule_set, middleware.enforcer, depth, True))
                if is_new:
                    self.rules += stage.attach(rule_set.rules)
        return stages


def _iterate_middlewares(app: object) -> Iterator[_Middleware]:
    for layer in iterate_wrapped_apps(app):
        if isinstance(layer, _Middleware):
            yield layer
        elif isinstance(layer, Starlette) and layer.middleware_stack is None:
            # Building the stack would forbid more middleware, or construct other classes twice.
            for factory, args, kwargs in layer.user_middleware:
                if hasattr(factory, "build_rule_set"):
                    yield from _iterate_middlewares(factory(_placeholder_app, *args, **kwargs))
        elif isinstance(layer, Starlette | Router):
            yield from _iterate_middlewares(layer.middleware_stack)


async def _placeholder_app(*arguments: object) -> None:
    """Stand inside a middleware that is constructed only to be inspected."""


def _get_template(route: RouteInfo | None) -> str:
    if route and not route.is_mount:
        return route.path
    return (route.path if route else "") + "/{rest:path}"


def _group_methods(route: RouteInfo | None) -> dict[str, list[str]]:
    """Map each method to list for `route` to the methods that it represents."""
    endpoint = route.endpoint if route and not route.is_mount else None
    methods = getattr(route and route.route, "methods", None)
    if route and isinstance(route.original, WebSocketRoute):
        methods = [WEBSOCKET]
    elif not methods and isinstance(endpoint, type) and issubclass(endpoint, HTTPEndpoint):
        methods = [method for method in METHODS if hasattr(endpoint, method.lower())]
    if not methods:
        return {ANY_METHOD: sorted(METHODS - {"HEAD"})}
    normalized = {normalize_method({"method": method}) for method in methods}
    return {method: [method] for method in sorted(normalized)}


def _match_stages(stages: list[_Stage], method: str, path: str) -> _SampleResult:
    rules, is_exempt = [], False
    for stage in stages:
        match = stage.rule_set.match_sample(method, partial(matches_sample, path, stage.depth))
        rules += stage.attach(match.rules)
        is_exempt |= match.is_exempt
    return _SampleResult(rules, is_exempt)


def _get_status(samples: list[_SampleResult]) -> Status:
    unlimited = [
        sample for sample in samples if all(attached.rule.shadow for attached in sample.rules)
    ]
    is_intended = all(sample.is_exempt for sample in unlimited)
    if len(unlimited) == len(samples):
        return "exempt" if is_intended else "unlimited"
    return "limited" if is_intended else "partly limited"
