"""Retry times, costs and combined limits, as an HTTP client observes them."""

import pytest
from fastapi import FastAPI

from ratelimit_asgi import (
    ConfigError,
    FixedWindow,
    RateLimitMiddleware,
    SlidingLog,
    TokenBucket,
    keys,
)
from tests.support.asgi import get_statuses, send_request
from tests.support.clock import START_TIME
from tests.support.integrations import define_rule
from tests.support.markers import on_algorithm_store_pairs, on_all_stores, on_integrations


async def send_requests_at(app, clock, *offsets):
    """Send a request at each offset from `START_TIME`. Return each status and `Retry-After`."""
    results = []
    for offset in offsets:
        clock.advance(START_TIME + offset - clock())
        response = await send_request(app)
        results.append((response.status, response.headers.get("retry-after")))
    return results


ADMITTED = 200, None


@on_integrations("middleware")
@on_all_stores
async def test_fixed_window_retry_after_is_window_end(integration, limiter, clock):
    app = integration.build_app(limiter, FixedWindow("2/minute"))
    results = await send_requests_at(app, clock, 0, 0, 25, 59.2, 60)
    assert results == [ADMITTED, ADMITTED, (429, "35"), (429, "1"), ADMITTED]


@on_integrations("middleware")
@on_all_stores
async def test_token_bucket_retry_after_is_next_token(integration, limiter, clock):
    app = integration.build_app(limiter, TokenBucket("6/minute"))
    results = await send_requests_at(app, clock, *[0] * 6, 0.5, 5, 9.9, 10)
    assert results == [*[ADMITTED] * 6, (429, "10"), (429, "5"), (429, "1"), ADMITTED]


@on_integrations("middleware")
@on_all_stores
async def test_retry_after_is_longest_of_refusing_limits(integration, limiter, clock):
    app = integration.build_app(limiter, [SlidingLog("1/second"), SlidingLog("2/minute")])
    actual = await send_requests_at(app, clock, 0, 1, 1.5, 60.5)
    assert actual == [ADMITTED, ADMITTED, (429, "59"), ADMITTED]


@on_integrations("middleware")
@on_all_stores
async def test_lowered_limit_refuses_until_enough_entries_expire(integration, limiter, clock):
    original_app = integration.build_app(limiter, SlidingLog("5/minute"), name="api")
    lowered_app = integration.build_app(limiter, SlidingLog("2/minute"), name="api")
    assert await send_requests_at(original_app, clock, 0, 10, 20, 30, 40) == [ADMITTED] * 5
    assert await send_requests_at(lowered_app, clock, 45) == [(429, "45")]
    assert (await send_request(lowered_app)).remaining == 0
    assert await send_requests_at(lowered_app, clock, 89, 90) == [(429, "1"), ADMITTED]


@on_algorithm_store_pairs
@on_integrations("middleware", "dependency")
@pytest.mark.parametrize("step", [1, -1])
async def test_refusal_does_not_charge_shared_limit(integration, limiter, algorithm, step):
    shared_rule, route_rule = (
        define_rule(algorithm("10/minute"), name="both"),
        define_rule(algorithm("3/minute")),
    )
    app = integration.build_app_with_routes(
        limiter, {"/a": [shared_rule, route_rule][::step], "/b": [shared_rule]}
    )
    assert await get_statuses(app, *["/a"] * 5) == [200] * 3 + [429] * 2
    assert await get_statuses(app, *["/b"] * 8) == [200] * 7 + [429]


@on_algorithm_store_pairs
@on_integrations("middleware")
async def test_refusal_of_one_user_does_not_charge_global_limit(integration, limiter, algorithm):
    rules = [
        define_rule(algorithm("10/minute"), key=keys.everyone),
        define_rule(algorithm("5/minute"), key=keys.header("X-User")),
    ]
    app = integration.build_app_with_routes(limiter, {"/": rules})
    assert await get_statuses(app, *"/" * 8, headers={"X-User": "a"}) == [200] * 5 + [429] * 3
    assert await get_statuses(app, *"/" * 5, headers={"X-User": "b"}) == [200] * 5
    assert await get_statuses(app, "/", headers={"X-User": "c"}) == [429]


async def test_middleware_counts_request_that_route_refuses(limiter):
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="10/minute")
    app.get("/a", dependencies=[limiter.depends("3/minute")])(lambda: "a")
    app.get("/b")(lambda: "b")
    assert await get_statuses(app, *["/a"] * 5) == [200] * 3 + [429] * 2
    assert await get_statuses(app, *["/b"] * 8) == [200] * 5 + [429] * 3


def get_cost(request):
    return int(request.query_params["cost"])


@on_algorithm_store_pairs
@on_integrations("middleware")
async def test_cost_above_remaining_charges_nothing(integration, limiter, algorithm):
    app = integration.build_app(limiter, algorithm("10/minute"), cost=get_cost)
    responses = [await send_request(app, f"/?cost={cost}") for cost in (5, 6, 5)]
    actual = [(response.status, response.remaining) for response in responses]
    assert actual == [(200, 5), (429, 5), (200, 0)]


@on_algorithm_store_pairs
@on_integrations("middleware")
async def test_impossible_or_negative_cost_charges_nothing(integration, limiter, algorithm):
    app = integration.build_app(limiter, algorithm("10/minute"), cost=get_cost)
    for cost in 100, 10**40:
        response = await send_request(app, f"/?cost={cost}")
        assert (response.status, response.headers.get("retry-after")) == (429, None)
    with pytest.raises(ConfigError, match="-1"):
        await send_request(app, "/?cost=-1")
    response = await send_request(app, "/?cost=10")
    assert (response.status, response.remaining, integration.served_paths) == (200, 0, ["/"])


@on_algorithm_store_pairs
async def test_single_limit_admits_then_refuses(integration, limiter, algorithm):
    app = integration.build_app(limiter, algorithm("1/minute"))
    assert await get_statuses(app, "/", "/") == [200, 429]


@on_algorithm_store_pairs
@on_integrations("middleware")
async def test_zero_limit_always_refuses_without_retry_after(
    integration, limiter, clock, algorithm
):
    app = integration.build_app(limiter, algorithm("0/minute"))
    assert await send_requests_at(app, clock, 0, 3600) == [(429, None)] * 2
    assert (await send_request(app)).error["retryAfter"] is None
    assert integration.served_paths == []


async def test_limit_function_selects_limit_or_none(integration, limiter):
    plans = {"free": "1/minute", "paid": TokenBucket("2/minute"), "staff": None}
    app = integration.build_app(limiter, lambda request: plans[request.query_params["plan"]])
    assert await get_statuses(app, *["/?plan=free"] * 2) == [200, 429]
    assert await get_statuses(app, *["/?plan=paid"] * 3) == [200, 200, 429]
    assert await get_statuses(app, *["/?plan=staff"] * 3) == [200] * 3


async def test_async_when_function_selects_requests(integration, limiter):
    async def is_heavy(request):
        return "heavy" in request.query_params

    app = integration.build_app(limiter, "1/minute", when=is_heavy)
    assert await get_statuses(app, "/", "/?heavy", "/", "/?heavy") == [200, 200, 200, 429]
    assert "x-ratelimit-limit" not in (await send_request(app)).headers


@on_integrations("middleware")
async def test_named_rule_shares_counter_with_direct_calls(integration, limiter):
    app = integration.build_app(limiter, "2/minute", name="api")
    await limiter.hit("2/minute", key=keys.ip.of("192.0.2.1"), name="api")
    assert await get_statuses(app, "/", "/") == [200, 429]
    await limiter.reset("2/minute", key=keys.ip.of("192.0.2.1"), name="api")
    assert (await send_request(app)).remaining == 1
