"""Default rule names are stable across restarts and reordering, and unique per rule."""

import itertools
import os
import subprocess
import sys
from functools import partial

import pytest

from ratelimit_asgi import FixedWindow, Quota, keys
from tests.support.asgi import get_statuses, send_request
from tests.support.integrations import define_rule
from tests.support.markers import on_integrations
from tests.support.servers import ROOT


def has_parameter(name, request):
    return name in request.query_params


def build_condition(name):
    return lambda request: name in request.query_params


class HasParameter:
    def __init__(self, name):
        self.name = name

    def __call__(self, request):
        return self.name in request.query_params


CONDITIONS = {
    "lambdas": [
        lambda request: "a" in request.query_params,
        lambda request: "b" in request.query_params,
    ],
    "opposites": [
        lambda request: "a" in request.query_params,
        lambda request: "a" not in request.query_params,
    ],
    "closures": [build_condition("a"), build_condition("b")],
    "partials": [partial(has_parameter, "a"), partial(has_parameter, "b")],
    "instances": [HasParameter("a"), HasParameter("b")],
    "methods": [HasParameter("a").__call__, HasParameter("b").__call__],
}


@on_integrations("middleware", "dependency")
@pytest.mark.parametrize("condition_type", CONDITIONS)
async def test_counters_survive_reordering_of_rules_differing_by_function(
    integration, limiter, condition_type
):
    rules = [define_rule("5/minute", when=when) for when in CONDITIONS[condition_type]]
    original_app, reordered_app = (
        integration.build_app_with_routes(limiter, {"/": rules}),
        integration.build_app_with_routes(limiter, {"/": rules[::-1]}),
    )
    await get_statuses(original_app, "/?a", "/?a", "/?b")
    actual = [(await send_request(reordered_app, path)).remaining for path in ("/?a", "/?b")]
    assert actual == [2, 3]


@on_integrations("middleware", "dependency")
async def test_counters_survive_reordering_of_rules_and_limits(integration, limiter):
    remaining_values = []
    for limits in ["9/minute", "20/hour"], ["20/hour", "9/minute"]:
        rules = [
            define_rule(limits),
            define_rule("9/minute", key=keys.everyone),
            define_rule("90/minute", cost=2),
        ]
        for order in itertools.islice(itertools.permutations(rules), 0, None, 2):
            response = await send_request(integration.build_app_with_routes(limiter, {"/": order}))
            remaining_values.append(
                sorted(
                    int(item.split(";")[0])
                    for item in response.headers["ratelimit"].split("a=")[1:]
                )
            )
    assert remaining_values == [
        [9 - count, 9 - count, 20 - count, 90 - 2 * count] for count in range(1, 7)
    ]


async def test_equal_rules_have_separate_counters(integration, limiter):
    rules = [
        define_rule("2/minute"),
        define_rule("2/minute"),
        define_rule("2/minute", key=keys.ip),
        define_rule("2/60s"),
    ]
    app = integration.build_app_with_routes(limiter, {"/": rules})
    await limiter.hit("2/minute", key=keys.ip.of("192.0.2.1"))
    assert (await send_request(app)).headers["ratelimit"].count(";a=1;") == 4
    assert await get_statuses(app, "/", "/") == [200, 429]


async def test_counters_survive_added_routes_and_rules(integration, limiter):
    await send_request(integration.build_app_with_routes(limiter, {"/": [define_rule("5/minute")]}))
    extended_routes = {
        "/new": [define_rule("5/minute")],
        "/": [define_rule("9/hour"), define_rule("5/minute")],
    }
    app = integration.build_app_with_routes(limiter, extended_routes)
    assert (await send_request(app)).remaining == 3


@on_integrations("middleware")
@pytest.mark.parametrize(
    "define_rule_with_amount",
    [
        lambda amount: define_rule(FixedWindow(f"{amount}/minute"), name="api"),
        lambda amount: define_rule(lambda _: f"{amount}/minute"),
        lambda amount: define_rule(Quota(f"{amount}/day")),
    ],
    ids=["named", "function", "quota"],
)
async def test_counter_survives_changed_amount(integration, limiter, define_rule_with_amount):
    await send_request(
        integration.build_app_with_routes(limiter, {"/": [define_rule_with_amount(5)]})
    )
    app = integration.build_app_with_routes(limiter, {"/": [define_rule_with_amount(9)]})
    assert (await send_request(app)).remaining == 7


SCRIPT = """
import asyncio, sys
from ratelimit_asgi import Limiter, keys
from tests.support.asgi import send_request
from tests.rules.test_default_names import CONDITIONS
from tests.support.integrations import BASIC_INTEGRATIONS, Integration, define_rule

for name in BASIC_INTEGRATIONS:
    rules = [define_rule("5/hour", when=when) for pair in CONDITIONS.values() for when in pair]
    rules += [define_rule(lambda _: "5/hour", key=keys.header("X-Key"))]
    routes = {f"GET,POST,PUT /{name}": rules}
    app = Integration(name).build_app_with_routes(Limiter(sys.argv[1]), routes)
    state = asyncio.run(send_request(app, f"/{name}?a")).headers["ratelimit"]
    print(*{item.partition(";")[0] for item in state.split(";a=")[1:]})
"""


def test_counters_survive_restart_with_different_hash_seed(tmp_path):
    def run_process(seed):
        command = [sys.executable, "-c", SCRIPT, f"shared://{tmp_path}/counts"]
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output(command, cwd=ROOT, env=env, text=True).split()

    assert [run_process("1"), run_process("2")] == [["4"] * 4, ["3"] * 4]
