"""`Enforcer.enforce` returns an awaitable only if it must wait."""

import asyncio
from collections import Counter
from inspect import isawaitable

import pytest

from ratelimit_asgi import Rule, keys
from ratelimit_asgi.asgi.context import MiddlewareContext
from ratelimit_asgi.rules.rule_set import RuleSet
from tests.support.asgi import build_scope
from tests.support.markers import on_stores


def enforce_rules(limiter, *rules):
    """Return the result of `enforce` for a new GET request, without awaiting it."""
    scope, enforcer = build_scope(method="GET"), limiter.enforcer
    rule_set = RuleSet(enforcer.bind_rules([(rule, "app") for rule in rules], Counter()))
    context = MiddlewareContext(None, Counter())
    return enforcer.enforce(rule_set.match_request(scope), context, scope, asyncio.Future)


@on_stores("memory", "shared")
@pytest.mark.parametrize(
    "rules",
    [
        [Rule("1/minute")],
        [Rule("1/minute; 9/hour", key=keys.header("X-Key")), Rule("5/minute", key=keys.everyone)],
    ],
    ids=["single", "several"],
)
def test_constant_rules_on_local_store_return_bool(limiter, rules):
    assert enforce_rules(limiter, *rules) is True
    assert enforce_rules(limiter, *rules) is False


@on_stores("fakeredis")
def test_unmatched_request_returns_true_on_remote_store(limiter):
    assert enforce_rules(limiter, Rule("0/minute", path="/other")) is True


@pytest.mark.parametrize(
    ("store", "key"),
    [("memory", lambda _: "a"), ("fakeredis", None)],
    ids=["key function", "remote store"],
    indirect=["store"],
)
async def test_user_function_or_remote_store_returns_awaitable(limiter, key):
    for expected in True, False:
        result = enforce_rules(limiter, Rule("1/minute", key=key))
        assert isawaitable(result)
        context = MiddlewareContext(None, Counter())
        assert limiter.enforcer.resume(await result, context, asyncio.Future) is expected
