"""Selects the rules that apply to a request."""

from collections.abc import Callable, Sequence

from starlette.types import Scope

from ratelimit_asgi._support.cache import BoundedCache
from ratelimit_asgi.core.check import Check
from ratelimit_asgi.keys.builtin import BuiltinKeyFunction
from ratelimit_asgi.keys.proxies import TrustedProxies
from ratelimit_asgi.stores.steps import Keys

from .binding import BoundRule, get_check
from .methods import normalize_method
from .paths import PathIndex, PathPattern, get_route_path

_MAX_CACHE_SIZE = 4096
_MAX_CACHED_PATH_LENGTH = 200
_ALL_PATHS = PathPattern("/*")


class RuleMatch:
    """The `rules` that match a request. `is_exempt` means that an exemption removed them all."""

    __slots__ = ("_key_functions", "check", "is_exempt", "rules", "single_key_function")

    def __init__(self, rules: Sequence[BoundRule], is_exempt: bool = False) -> None:
        self.rules = rules
        self.is_exempt = is_exempt
        self.check: Check | None = None
        """The rules' check, or `None` if the user's functions must be called to resolve it."""
        self.single_key_function: BuiltinKeyFunction | None = None
        """The key function of `check`, if that has one step, which takes no slot."""
        key_functions = [*filter(None, [bound.get_key_function_if_constant() for bound in rules])]
        if rules and len(key_functions) == len(rules):
            rule_values = [(bound, bound.rule.limits, bound.rule.cost) for bound in rules]
            self.check = check = get_check(*rule_values)
            self._key_functions = [key_functions[index] for index in check.rule_indexes]
            if len(check.steps) == 1 and not check.slot_indexes:
                [self.single_key_function] = key_functions

    def read_keys(self, scope: Scope, proxies: TrustedProxies) -> Keys:
        """Return the keys of the request `scope` for the steps of `check`."""
        keys: list[str] = []
        previous = None
        for function in self._key_functions:
            keys.append(keys[-1] if function is previous else function.read_key(scope, proxies))
            previous = function
        return keys


class ResolvedMatch(RuleMatch):
    """A match whose functions were called for one request, and gave this `check` and `keys`."""

    __slots__ = ("_keys",)

    def __init__(self, check: Check, keys: Keys) -> None:
        self.rules, self.is_exempt, self.single_key_function = (), False, None
        self.check, self._keys = check, keys

    def read_keys(self, scope: Scope, proxies: TrustedProxies) -> Keys:
        return self._keys


class RuleSet:
    """An immutable set of `rules`, none of which applies on a path in `exempt`."""

    def __init__(self, rules: Sequence[BoundRule], exempt: Sequence[PathPattern] = ()) -> None:
        self.rules = tuple(rules)
        self.patterns = (*filter(None, [bound.rule.path for bound in rules]), *exempt)
        """The path patterns of the rules and the exemptions."""
        # A pattern's index is that of its rule, and the exemptions follow.
        self._indexed_patterns = [*(bound.rule.path or _ALL_PATHS for bound in rules), *exempt]
        self._path_index = PathIndex(self._indexed_patterns)
        self._matches_by_indexes = BoundedCache[tuple[int, ...], RuleMatch](_MAX_CACHE_SIZE)
        self._matches_by_request = BoundedCache[tuple[str, str], RuleMatch](_MAX_CACHE_SIZE)
        is_uniform = not (self.patterns or any(bound.rule.methods for bound in rules))
        self.uniform_match = RuleMatch(self.rules) if is_uniform else None
        """The result of `match_request`, if it is the same for every request."""

    def match_request(self, scope: Scope, root_path: str | None = None) -> RuleMatch:
        """Return the rules for the request `scope`. A `root_path` overrides the scope's."""
        if self.uniform_match is not None:
            return self.uniform_match
        method = normalize_method(scope)
        path = get_route_path(scope, root_path) if self.patterns else "/"
        match = self._matches_by_request.get((method, path))
        if match is None:
            # A target that is not a path, as in `OPTIONS *`, still reaches the app.
            indexes = self._path_index.find_matches(path if path.startswith("/") else f"/{path}")
            match = self._select_rules(method, indexes)
            if len(path) <= _MAX_CACHED_PATH_LENGTH:
                self._matches_by_request.put((method, path), match)
        return match

    def match_sample(self, method: str, matches_path: Callable[[PathPattern], bool]) -> RuleMatch:
        """Return the rules for a hypothetical request, whose path `matches_path` tests."""
        patterns = enumerate(self._indexed_patterns)
        indexes = [index for index, pattern in patterns if matches_path(pattern)]
        return self._select_rules(method, indexes)

    def _select_rules(self, method: str, pattern_indexes: list[int]) -> RuleMatch:
        rules = self.rules
        if max(pattern_indexes, default=-1) >= len(rules):
            return _EXEMPT
        indexes = tuple(
            sorted([index for index in pattern_indexes if rules[index].rule.matches_method(method)])
        )
        return self._matches_by_indexes.get(indexes) or self._matches_by_indexes.put(
            indexes, RuleMatch([rules[index] for index in indexes])
        )


_EXEMPT = RuleMatch((), is_exempt=True)
