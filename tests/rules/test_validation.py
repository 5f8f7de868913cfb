"""An invalid option raises `ConfigError` as early as possible, with the value and the fix."""

import math
from functools import partial

import pytest
from fastapi import Depends, FastAPI, Request
from starlette.applications import Starlette

from ratelimit_asgi import (
    Charge,
    Concurrency,
    ConfigError,
    Limiter,
    Quota,
    RateLimitMiddleware,
    Rule,
    TokenBucket,
    keys,
)
from tests.support.asgi import minimal_app, send_request
from tests.support.markers import on_integrations
from tests.support.routes import get_user

LIMITER = Limiter("memory://")
build_middleware = partial(RateLimitMiddleware, minimal_app)
RULE_BUILDERS = {"rule": Rule, "decorator": LIMITER.limit, "dependency": LIMITER.depends}


def assert_config_error(configure, *fragments):
    """Assert that `configure()` raises a `ConfigError` that contains each of `fragments`."""
    with pytest.raises(ConfigError) as exc_info:
        configure()
    for fragment in fragments:
        assert fragment in str(exc_info.value)


@pytest.mark.parametrize("builder", [*RULE_BUILDERS, "middleware"])
@pytest.mark.parametrize(
    "limit",
    ["5/minuet", "5/minutesss", "2/second; 30 pre hour", "-1/minute", "", "5/month", 100, []],
)
def test_invalid_limit_raises(builder, limit):
    assert_config_error(lambda: RULE_BUILDERS.get(builder, build_middleware)(limit), repr(limit))


@pytest.mark.parametrize("builder", RULE_BUILDERS)
@pytest.mark.parametrize(
    ("options", "fragments"),
    [
        ({"limit": None}, ["None", "'100/minute'"]),
        ({"limit": ["1/second", "5/minuet"]}, ["'5/minuet'"]),
        ({"limit": TokenBucket}, ["TokenBucket('10/second')"]),
        ({"limit": lambda: "5/minute"}, ["limit=", "lambda connection"]),
        ({"cost": -1}, ["-1", "integer"]),
        ({"key": "X-API-Key"}, ["'X-API-Key'", "keys.header"]),
        ({"key": keys.header}, ["keys.header('X-API-Key')"]),
        ({"key": lambda: "a"}, ["key=", "lambda connection"]),
        ({"when": True}, ["when=True", "lambda connection"]),
        ({"when": Depends(bool)}, ["when cannot be Depends", "lambda"]),
        ({"count_if": 401}, ["count_if=401", "lambda status"]),
        ({"name": " "}, ["' '", "'login'"]),
        ({"ban": "invalid"}, ["'invalid'"]),
        ({"shadow": "false"}, ["shadow must be True or False, got 'false'"]),
        ({"limit": Concurrency(1), "cost": 2}, ["cost", "Concurrency", "on a rule with a rate"]),
        ({"costs": 2}, ["'costs'", "did you mean 'cost'"]),
        ({"burst": 2}, ["'burst'", "TokenBucket"]),
        ({"key_func": len}, ["'key_func'", "key="]),
        ({"exempt_when": len}, ["'exempt_when'", "opposite"]),
    ],
    ids=lambda value: " ".join(value),
)
def test_invalid_rule_option_raises(builder, options, fragments):
    assert_config_error(
        lambda: RULE_BUILDERS[builder](**{"limit": "1/minute"} | options), *fragments
    )


@pytest.mark.parametrize(
    "path",
    [
        *("", "login", "GET /login", "https://shop.test/a", "/a?b=1", "/a#b", "/a, /b", "/a|/b"),
        *("/api*", "/*/a", "/api/**", "^/api/.*", "/api/.+", r"/users/(\d+)", "/login$"),
        *("/users/:id", "/users/<id>", "/users/[id]", "/users/{id", "/{}", "/{a}/{a}"),
        *("/{id:integer}", 5),
    ],
)
def test_invalid_path_raises(path):
    assert_config_error(lambda: Rule("1/minute", path=path), repr(path))
    assert_config_error(lambda: build_middleware("1/minute", exempt=[path]), repr(path))


@pytest.mark.parametrize("methods", [["PSOT"], [], "", ["GET", 1]], ids=repr)
def test_invalid_methods_raise(methods):
    assert_config_error(lambda: Rule("1/minute", methods=methods), repr(methods), "['GET', 'POST']")


@pytest.mark.parametrize("option", ["trusted_proxies", "allow"])
@pytest.mark.parametrize("network", ["10.0.0.0/33", "10.0.0", "10.0.0.*", "localhost", "*"])
def test_invalid_network_raises(option, network):
    assert_config_error(
        lambda: Limiter(**{option: [network]}), repr(network), option, "'10.0.0.0/8'"
    )


@pytest.mark.parametrize(
    ("options", "fragments"),
    [
        ({"trusted_proxies": True}, ["True", "how many"]),
        ({"trusted_proxies": -1}, ["-1", "how many"]),
        ({"allow": [lambda: True]}, ["allow=", "lambda connection"]),
        ({"on_outage": "open"}, ["'open'", "'allow'"]),
        ({"timeout": 0}, ["timeout", "greater than 0, got 0"]),
        ({"jitter": -1}, ["jitter", "-1", "0 or more"]),
        ({"on_refusal": lambda request: None}, ["lambda connection, decision"]),
        ({"documentation": 5}, ["documentation", "link", "got 5"]),
        ({"enabled": "false"}, ["'false'", "True or False"]),
        ({"prefix": "a {b}"}, ["'a {b}'", "'shop'"]),
        ({"clock": 5}, ["clock", "ManualClock", "got 5"]),
        ({"store": keys.ip}, ["redis://"]),
        ({"trusted_proxy": 1}, ["did you mean 'trusted_proxies'"]),
        ({"default_limits": []}, ["limiter.depends", "per route"]),
    ],
    ids=lambda value: " ".join(value),
)
def test_invalid_limiter_option_raises(options, fragments):
    assert_config_error(lambda: Limiter(**options), *fragments)


@pytest.mark.parametrize(
    ("configure", "fragments"),
    [
        (build_middleware, ["limit='100/minute'"]),
        (lambda: build_middleware(rules=["5/minute"]), ["'5/minute'", "Rule("]),
        (lambda: build_middleware("1/minute", limiter="redis://"), ["Limiter("]),
        (lambda: build_middleware("1/minute", trusted_proxies=1), ["give it to Limiter"]),
        (lambda: build_middleware("1/minute", cost=2), ["give it to Rule"]),
        (lambda: LIMITER.limit("1/minute", methods=["POST"]), ["methods", "Rule("]),
        (
            lambda: LIMITER.limit(Rule("1/minute"), cost=2),
            ["either", "Rules that each have their own"],
        ),
        (lambda: LIMITER.limit("1/minute")(Starlette), ["function or a method"]),
        (lambda: keys.header("X API Key"), ["'X API Key'", "'X-API-Key'"]),
    ],
    ids=lambda value: "" if callable(value) else value[0],
)
def test_misplaced_option_raises(configure, fragments):
    assert_config_error(configure, *fragments)


async def test_decorator_without_arguments_never_calls_endpoint():
    @LIMITER.limit
    async def endpoint(request: Request): ...

    fastapi_app, starlette_app = FastAPI(), Starlette()
    fastapi_app.add_api_route("/", endpoint)
    starlette_app.add_route("/", endpoint)
    assert (await send_request(fastapi_app)).status == 422
    with pytest.raises(ConfigError, match=r"limiter.limit\('5/minute'\)"):
        await send_request(starlette_app)


INVALID_COSTS = [-1, 1.5, math.nan, math.inf, True, "many"]


@pytest.mark.parametrize(
    ("configure", "message"),
    [
        (lambda _: Quota("1/day", tz="Europe/Amsterdm"), r"'Europe/Amsterdm'.*IANA name"),
        (lambda _: Quota("1/hour"), r"not a calendar period.*day, week or month"),
        (lambda _: Rule("1000/month"), r"ambiguous.*30 days.*Quota"),
        (lambda _: Rule("1/minute", ban="15 minuets"), r"'15 minuets'.*'90 seconds'"),
        (lambda _: Rule("1/minute", ban="0 seconds"), r"'0 seconds'.*from 1 ms"),
        (lambda _: Rule("1/minute", ban=900), r"900.*15 minutes"),
        (lambda _: Concurrency(-1), r"integer.*got -1"),
        (lambda _: Concurrency(1, queue=math.inf), r"queue must be an integer.*got inf"),
        (lambda _: Concurrency(1, max_wait=-1), r"max_wait must be .*seconds.*-1"),
        (
            lambda limiter: limiter.acquire("1/second", max_wait=-1),
            r"max_wait must be .*seconds.*-1",
        ),
        (lambda limiter: limiter.acquire(Concurrency(4), cost=2), r"one slot.*cost"),
        (lambda limiter: limiter.acquire(Rule("1/second")), r"not a limit.*'100/minute'"),
        (lambda limiter: limiter.acquire("1/second", key=Depends(get_user)), r"a key must be"),
        (lambda _: Limiter(key=Depends(get_user)), r"key cannot be Depends"),
    ],
)
def test_invalid_argument_raises_at_call(limiter, configure, message):
    with pytest.raises(ConfigError, match=message):
        configure(limiter)


@pytest.mark.parametrize("option", ["limit", "key", "cost"])
def test_depends_in_middleware_rule_raises(limiter, option):
    rule = Rule(**{"limit": "1/second", option: Depends(get_user)})
    with pytest.raises(ConfigError, match=rf"{option}=Depends.*middleware.*limiter\.depends"):
        RateLimitMiddleware(FastAPI(), limiter=limiter, rules=[rule])


@on_integrations("starlette", "starlette+middleware")
async def test_depends_on_starlette_route_raises(make_route):
    with pytest.raises(ConfigError, match=r"needs a FastAPI route.*function"):
        await make_route(Rule("1/second", key=Depends(get_user))).send_request()


@on_integrations("dependency")
async def test_count_if_in_dependency_without_middleware_raises(make_route):
    route = make_route(Rule("1/second", count_if=bool))
    with pytest.raises(ConfigError, match=r"count_if.*add_middleware"):
        await route.send_request()
    assert route.entered_names == []


async def test_hit_with_concurrency_raises(limiter):
    with pytest.raises(ConfigError, match=r"Concurrency.*acquire"):
        await limiter.hit(["1/second", Concurrency(1)], key="a")


@pytest.mark.parametrize("cost", INVALID_COSTS)
@on_integrations("middleware")
async def test_invalid_cost_raises_from_every_source(limiter, make_route, cost):
    async def settle_charge(request):
        Charge.of(request).settle(cost)

    raises_cost_error = pytest.raises(ConfigError, match=r"the cost.*integer.*math\.ceil")
    assert_config_error(
        lambda: Rule("9/minute", cost=cost), "the cost", repr(cost), "integer", "math.ceil"
    )
    with raises_cost_error:
        limiter.acquire("9/minute", cost=cost)
    with raises_cost_error:
        await limiter.hit("9/minute", key="a", cost=cost)
    with raises_cost_error:
        await make_route(Rule("9/minute", cost=lambda _: cost)).send_request()
    with raises_cost_error:
        await make_route(Rule("9/minute", cost=1), respond=settle_charge).send_request()


@on_integrations("middleware")
@pytest.mark.parametrize("limit", ["", "9/minuet", 9, []])
async def test_limit_function_returning_invalid_limit_raises(make_route, limit):
    route = make_route(Rule(lambda _: limit))
    with pytest.raises(ConfigError, match="100/minute"):
        await route.send_request()
    assert route.entered_names == []
