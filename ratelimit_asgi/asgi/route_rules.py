"""The rules of one decorator or dependency, on each route where it is used."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from starlette.types import Scope

from ratelimit_asgi._support.cache import BoundedCache
from ratelimit_asgi.rules.binding import BoundRule
from ratelimit_asgi.rules.methods import WEBSOCKET, normalize_method
from ratelimit_asgi.rules.rule import Rule
from ratelimit_asgi.rules.rule_set import RuleMatch, RuleSet

from .cors import expose_limit_headers
from .enforcer import Enforcer
from .routes import RouteInfo, find_current_routes

ROUTE_RULES_ATTRIBUTE = "ratelimit_route_rules"
"""The attribute in which an endpoint or a dependency lists its `RouteRules`."""

_MAX_CACHE_SIZE = 8192

type _RuleSets = list[tuple[RouteInfo, RuleSet]]
"""The rules for each occurrence of one route in an app."""

type RouteMatch = tuple[RuleMatch, bool]
"""A request's rules, and whether nothing runs between their decorator and the response."""


class RouteRules:
    """`rules` that `enforcer` applies on a route, counted separately per route and method."""

    def __init__(self, enforcer: Enforcer, rules: Sequence[Rule]) -> None:
        self.enforcer = enforcer
        self.rules = rules
        self.wrapper: object = None
        """The decorator's wrapper, or `None` for a dependency."""
        self._cache = BoundedCache[tuple[object, ...], tuple[_RuleSets, bool, object]](
            _MAX_CACHE_SIZE
        )
        self._last: tuple[object, object, str | None, RouteMatch] = (
            None,
            None,
            "",
            (RuleMatch(()), False),
        )
        """A router, route and method, and the match that holds for all their requests."""

    def match_request(self, scope: Scope) -> RouteMatch:
        """Return the match for the request `scope`, which has been routed."""
        # Most rules are on a single route, so the previous match usually applies.
        router, route, method, match = self._last
        try:
            if scope["route"] is route and scope["method"] == method and scope["router"] is router:
                return match
        except KeyError:
            pass  # A WebSocket has no method, and not every router sets the other keys.
        return self._match_route(scope)

    def _match_route(self, scope: Scope) -> RouteMatch:
        router, route, endpoint = scope.get("router"), scope.get("route"), scope.get("endpoint")
        key = id(router), id(route), id(endpoint), normalize_method(scope)
        if (cached := self._cache.get(key)) is None:
            rule_sets = self._build_rule_sets(scope)
            is_outermost = all(self._is_outermost(info) for info, _ in rule_sets)
            # The ids stay unique, because the cached value keeps their objects alive.
            cached = self._cache.put(key, (rule_sets, is_outermost, (router, route, endpoint)))
        rule_sets, is_outermost, _ = cached
        if len(rule_sets) > 1:
            return _select_rule_set(rule_sets, scope).match_request(scope), is_outermost
        [(info, rule_set)] = rule_sets
        match = rule_set.match_request(scope), is_outermost
        if rule_set.uniform_match and info.endpoint is endpoint and info.original is route:
            self._last = router, route, scope.get("method"), match
        return match

    def _is_outermost(self, info: RouteInfo) -> bool:
        # FastAPI exits a function-scoped dependency after the endpoint, and before the response.
        dependants = _iterate_dependants(getattr(info.route, "dependant", None))
        return info.endpoint is self.wrapper and all(
            getattr(dependant, "scope", None) != "function" for dependant in dependants
        )

    def build_rule_set(self, route: RouteInfo, method: str) -> RuleSet:
        """Return the rules for `method` on `route`, with names unique within the route."""
        used_names = Counter[str]()
        # Rules that the route does not declare, as on a function that it calls, are named last.
        return RuleSet(
            self._bind_among(list_route_rules(route.route, method), route, method, used_names)
            or self._bind_among([self], route, method, used_names)
        )

    def _build_rule_sets(self, scope: Scope) -> _RuleSets:
        expose_limit_headers(scope)
        method = normalize_method(scope)
        return [(route, self.build_rule_set(route, method)) for route in find_current_routes(scope)]

    def _bind_among(
        self, groups: list[RouteRules], route: RouteInfo, method: str, used_names: Counter[str]
    ) -> list[BoundRule]:
        """Name the rules of all `groups` together, and return those that belong to this one."""
        pairs = [(group, rule) for group in groups for rule in group.rules]
        pairs = [(group, rule) for group, rule in pairs if rule.matches_method(method)]
        location = f"{method} {route.template}"
        bound_rules = self.enforcer.bind_rules([(rule, location) for _, rule in pairs], used_names)
        return [
            bound for bound, (group, _) in zip(bound_rules, pairs, strict=True) if group is self
        ]


def list_route_rules(route: object, method: str = "") -> list[RouteRules]:
    """Return the rules of `route`'s dependencies and endpoint, in the order in which they run.

    `method` selects the handler of an endpoint that is a class.
    """
    endpoint = getattr(route, "endpoint", None)
    if isinstance(endpoint, type):
        endpoint = getattr(endpoint, "on_connect" if method == WEBSOCKET else method.lower(), None)
    while isinstance(endpoint, partial):
        endpoint = endpoint.func
    dependants = _iterate_dependants(getattr(route, "dependant", None))
    functions = [*(getattr(dependant, "call", None) for dependant in dependants), endpoint]
    groups = [getattr(function, ROUTE_RULES_ATTRIBUTE, ()) for function in functions]
    return list(dict.fromkeys(route_rules for group in groups for route_rules in group))


def _iterate_dependants(dependant: object) -> Iterator[object]:
    for dependency in getattr(dependant, "dependencies", ()):
        yield from _iterate_dependants(dependency)
        yield dependency


def _select_rule_set(rule_sets: _RuleSets, scope: Scope) -> RuleSet:
    for route, rule_set in rule_sets:
        if route.matches(scope, scope.get("app_root_path")):
            return rule_set
    _, first_rule_set = rule_sets[0]
    return first_rule_set
