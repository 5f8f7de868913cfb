"""`RuleSet`: matching, exemptions, and the caches of its matches."""

from collections import Counter

import pytest

from ratelimit_asgi import Rule, keys
from ratelimit_asgi.rules import rule_set as rule_set_module
from ratelimit_asgi.rules.binding import bind_rules
from ratelimit_asgi.rules.paths import PathPattern
from ratelimit_asgi.rules.rule_set import RuleSet
from tests.support.asgi import build_scope

RULES = [
    Rule("1/minute", name="user", path="/api/users/{id}"),
    Rule("1/minute", name="all"),
    Rule("1/minute", name="write", path="/api/*", methods=["POST"]),
    Rule("1/minute", name="read", path="/api/*", methods=["GET"]),
]


def build_rule_set(rules=RULES, exempt=()):
    bound_rules = bind_rules([(rule, "app") for rule in rules], keys.ip, "test", Counter())
    return RuleSet(bound_rules, [PathPattern(path) for path in exempt])


def match_path(rule_set, path, method="GET", **scope_options):
    return rule_set.match_request(build_scope(path, method=method, **scope_options))


def list_names(match):
    return [bound.rule.name for bound in match.rules]


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", "/", ["all"]),
        ("GET", "/api/users/7", ["user", "all", "read"]),
        ("HEAD", "/api/users/7", ["user", "all", "read"]),
        ("POST", "/api/users/7", ["user", "all", "write"]),
        ("POST", "/api", ["all", "write"]),
        ("DELETE", "/api/items", ["all"]),
        ("OPTIONS", "*", ["all"]),
    ],
)
def test_match_lists_applicable_rules_in_definition_order(method, path, expected):
    assert list_names(match_path(build_rule_set(), path, method)) == expected


def test_websocket_handshake_matches_get_rules():
    match = build_rule_set().match_request(build_scope("/api", type="websocket"))
    assert list_names(match) == ["all", "read"]


def test_root_path_argument_overrides_scope():
    rule_set, scope = build_rule_set(), build_scope("/v1/api", method="GET", root_path="/v2")
    assert list_names(rule_set.match_request(scope)) == ["all"]
    assert list_names(rule_set.match_request(scope, "/v1")) == ["all", "read"]


def test_exemption_removes_all_rules():
    rule_set = build_rule_set(exempt=["/api/users/me"])
    exempt_match = match_path(rule_set, "/api/users/me")
    assert (list_names(exempt_match), exempt_match.is_exempt) == ([], True)
    assert list_names(match_path(rule_set, "/api/users/7")) == ["user", "all", "read"]


def test_unmatched_request_is_not_exempt():
    match = match_path(build_rule_set([Rule("1/minute", path="/login")], ["/health"]), "/")
    assert (list_names(match), match.is_exempt, match.check) == ([], False, None)


def test_requests_with_same_rules_share_one_match():
    rule_set = build_rule_set()
    match = match_path(rule_set, "/api/users/1")
    assert match_path(rule_set, "/api/users/2", "HEAD") is match
    assert match_path(rule_set, "/api/users/1", "POST") is not match
    assert rule_set.match_sample("GET", lambda pattern: True) is match


def test_rules_without_path_or_methods_share_one_match_and_cache_nothing():
    rule_set = build_rule_set([Rule("1/minute")])
    assert match_path(rule_set, "/a") is match_path(rule_set, "/b", "POST")
    assert rule_set._matches_by_request == {}


@pytest.mark.parametrize(
    ("options", "is_constant"),
    [
        ({}, True),
        ({"key": keys.header("X-Key"), "cost": 2}, True),
        ({"limit": lambda _: "1/minute"}, False),
        ({"key": lambda _: "a"}, False),
        ({"cost": lambda _: 1}, False),
        ({"when": lambda _: True}, False),
    ],
    ids=["default", "built-in key", "limit", "key", "cost", "when"],
)
def test_check_is_prebuilt_only_without_user_functions(options, is_constant):
    rule_set = build_rule_set([Rule("9/hour"), Rule(**{"limit": "5/minute"} | options)])
    assert (match_path(rule_set, "/").check is not None) is is_constant


def test_caches_are_bounded_and_matches_stay_correct(monkeypatch):
    monkeypatch.setattr(rule_set_module, "_MAX_CACHE_SIZE", 4)
    names = [f"rule-{index}" for index in range(10)]
    rule_set = build_rule_set([Rule("1/minute", name=name, path=f"/{name}") for name in names])
    cache_sizes = []
    for name in names * 2:
        assert list_names(match_path(rule_set, f"/{name}")) == [name]
        cache_sizes.append((len(rule_set._matches_by_request), len(rule_set._matches_by_indexes)))
    assert cache_sizes == [(1, 1), (2, 2), (3, 3), (4, 4)] * 5


@pytest.mark.parametrize(("path_length", "cache_size"), [(200, 1), (201, 0)])
def test_long_path_is_matched_but_not_cached(path_length, cache_size):
    rule_set = build_rule_set()
    assert list_names(match_path(rule_set, "/api/".ljust(path_length, "a"))) == ["all", "read"]
    assert len(rule_set._matches_by_request) == cache_size


def test_unknown_methods_share_one_cache_entry():
    rule_set = build_rule_set()
    for index in range(10):
        assert list_names(match_path(rule_set, "/api", f"METHOD{index}")) == ["all"]
    assert len(rule_set._matches_by_request) == 1
