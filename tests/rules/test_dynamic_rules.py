"""Limits, keys and costs that are computed for each request."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo

import pytest
from fastapi import Depends, FastAPI, HTTPException, Request

from ratelimit_asgi import Charge, Concurrency, Quota, RateLimitMiddleware, Rule, TokenBucket
from tests.support.asgi import send_request
from tests.support.markers import (
    on_all_integrations,
    on_fastapi_integrations,
    on_integrations,
    on_real_stores,
)
from tests.support.routes import get_token_count, get_user


@on_real_stores
async def test_changed_limit_applies_immediately_and_keeps_counter(make_route):
    plans = {"a": "2/minute"}
    route = make_route(Rule(lambda request: plans[get_user(request)], key=get_user))
    assert await route.get_statuses(3, user="a") == [200, 200, 429]
    plans["a"] = "5/minute"
    assert (await route.send_request(user="a")).remaining == 2
    plans["a"] = "1/minute"
    assert (await route.send_request(user="a")).status == 429


@on_real_stores
@on_integrations("middleware")
async def test_counter_survives_limit_above_exact_log_size(make_route, clock):
    plan = ["100/minute"]
    route = make_route(Rule(lambda _: plan[0], cost=get_token_count))
    await route.send_request(tokens=100)
    plan[0] = "1,000 per minute"
    assert (await route.send_request(tokens=1)).remaining == 899
    clock.advance(60)
    assert (await route.send_request(tokens=1)).remaining == 999


async def test_none_limit_skips_only_its_own_rule(make_route):
    async def get_limit(request):
        return None if get_user(request) == "staff" else [TokenBucket("1/minute"), Quota("9/day")]

    route = make_route(Rule(get_limit, key=get_user), Rule("3/minute", key=get_user))
    assert await route.get_statuses(4, user="staff") == [200, 200, 200, 429]
    assert await route.get_statuses(2, user="a") == [200, 429]


@on_real_stores
@on_integrations("middleware", "dependency")
async def test_concurrency_limit_can_increase_while_slots_are_acquired(make_route):
    slot_counts = [1]
    route = make_route(Rule(lambda _: Concurrency(slot_counts[0])))
    await route.start_blocked_request("a")
    assert (await route.send_request()).status == 429
    slot_counts[0] = 2
    await route.start_blocked_request("b")
    assert (await route.send_request()).status == 429


@on_all_integrations
async def test_limit_function_error_propagates(make_route):
    route = make_route(Rule(lambda request: {}[get_user(request)]))
    with pytest.raises(KeyError):
        await route.send_request(user="a")
    assert route.entered_names == []


async def test_when_function_selects_requests(make_route):
    route = make_route(Rule("1/minute", when=lambda request: not get_user(request)))
    assert await route.get_statuses(2, user="a") == [200, 200]
    assert await route.get_statuses(2) == [200, 429]


@on_real_stores
@on_integrations("middleware")
async def test_rules_with_different_costs_charge_atomically(make_route):
    route = make_route(Rule("3/minute"), Rule("100/minute", cost=get_token_count))
    actual = [(await route.send_request(tokens=cost)).status for cost in (60, 50, 50, 40)]
    assert actual == [200, 429, 429, 200]
    assert await route.get_statuses(2, tokens=0) == [200, 429]


@on_real_stores
@on_integrations("middleware")
async def test_quota_refusal_has_quota_type_and_ends_at_local_midnight(make_route, clock):
    route = make_route(Rule([Quota("1/day", tz="Europe/Amsterdam"), "1/second"]))
    await route.send_request()
    refusal = await route.send_request()
    assert refusal.error["type"] == "quota_exceeded"
    assert refusal.headers["retry-after"] == str(23 * 3600)
    clock.advance(23 * 3600)
    assert (await route.send_request()).status == 200


@on_real_stores
@on_integrations("middleware")
@pytest.mark.parametrize(
    ("period", "start", "hours"),
    [("day", "2027-03-28", 23), ("day", "2027-10-31", 25), ("month", "2028-02-01", 29 * 24)],
)
async def test_quota_follows_daylight_saving_and_leap_years(
    make_route, clock, period, start, hours
):
    zone = ZoneInfo("Europe/Amsterdam")
    clock.advance(datetime.fromisoformat(start).replace(tzinfo=zone).timestamp() - clock())
    route = make_route(Rule(Quota(f"1/{period}", tz="europe/amsterdam")))
    await route.send_request()
    assert (await route.send_request()).error["retryAfter"] == hours * 3600
    clock.advance(hours * 3600 - 0.000001)
    assert (await route.send_request()).status == 429
    clock.advance(0.000001)
    assert (await route.send_request()).status == 200


@dataclass
class HasStatus:
    """A `count_if` function that is unhashable, as `dataclass` defines `__eq__`."""

    status: int

    def __call__(self, status):
        return status == self.status


@on_integrations("middleware", "decorator", "starlette")
@pytest.mark.parametrize("limit", ["1/minute", lambda _: "1/minute"], ids=["constant", "function"])
async def test_unhashable_count_if_selects_counted_responses(make_route, limit):
    route = make_route(Rule(limit, count_if=HasStatus(401)))
    assert await route.get_statuses(2) == [200, 200]
    assert await route.get_statuses(2, status=401) == [401, 429]


def build_app_with_accounts(limiter, integration):
    """Return an app whose rule and endpoint share a dependency, the dependency, and its calls."""
    app, logins = FastAPI(), []

    def get_account(request: Request):
        logins.append(get_user(request))
        if get_user(request) is None:
            raise HTTPException(401)
        return {"id": get_user(request), "limit": "10/minute", "cost": 4}

    def depend_on_field(name):
        def read_field(account: Annotated[dict, Depends(get_account)]):
            return account[name]

        return Depends(read_field)

    async def endpoint(request: Request, account: Annotated[dict, Depends(get_account)]):
        return Charge.of(request).decision.remaining

    rule = Rule(depend_on_field("limit"), key=depend_on_field("id"), cost=depend_on_field("cost"))
    if integration.kind == "dependency":
        app.post("/", dependencies=[limiter.depends(rule)])(endpoint)
    else:
        app.post("/")(limiter.limit(rule)(endpoint))
    if integration.has_middleware:
        app.add_middleware(RateLimitMiddleware, limiter=limiter)
    return app, get_account, logins


@on_fastapi_integrations
async def test_depends_options_share_one_dependency_call(limiter, integration):
    app, _, logins = build_app_with_accounts(limiter, integration)
    responses = [await send_request(app, "/", "POST", query={"user": name}) for name in "aaab"]
    assert [response.status for response in responses] == [200, 200, 429, 200]
    assert [response.body for response in responses[:2]] == [b"6", b"2"]
    assert logins == list("aaab")
    assert (await send_request(app, "/", "POST")).status == 401


@on_fastapi_integrations
async def test_depends_options_use_dependency_overrides(limiter, integration):
    app, get_account, logins = build_app_with_accounts(limiter, integration)
    app.dependency_overrides[get_account] = lambda: {"id": 7, "limit": "3/minute", "cost": 3}
    assert [(await send_request(app, "/", "POST")).status for _ in range(2)] == [200, 429]
    assert logins == []
    app.dependency_overrides.clear()
    assert (await send_request(app, "/", "POST", query={"user": "a"})).remaining == 6
