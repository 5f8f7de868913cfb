"""examples/saas_api.py."""

import pytest

from tests.support.asgi import create_httpx_client


@pytest.fixture
def example(load_example):
    return load_example("saas_api")


@pytest.fixture
def call_api(example):
    async def send_request(key=None, path="/reports", method="GET", address="192.0.2.1"):
        async with create_httpx_client(example.app, address) as client:
            return await client.request(method, path, headers={"X-API-Key": key} if key else {})

    return send_request


async def test_anonymous_requests_are_limited_by_address(call_api):
    assert [(await call_api()).status_code for _ in range(61)] == [200] * 60 + [429]
    assert (await call_api(address="192.0.2.2")).status_code == 200
    assert (await call_api("key-a")).status_code == 200


async def test_unknown_api_keys_are_counted_by_address(call_api):
    assert [(await call_api(f"unknown-{index}")).status_code for index in range(61)] == [
        401
    ] * 60 + [429]
    assert (await call_api()).status_code == 429
    responses = [await call_api(f"unknown-{index}", "/usage") for index in range(61)]
    assert [response.status_code for response in responses] == [401] * 60 + [429]


async def test_plan_limit_spans_addresses_and_upgrade_keeps_counter(call_api):
    responses = [await call_api("key-a", address=f"192.0.2.{index}") for index in range(101)]
    assert [response.status_code for response in responses] == [200] * 100 + [429]
    assert (await call_api("key-b")).headers["x-ratelimit-remaining"] == "999"
    await call_api("key-a", "/plan/pro", "PUT")
    assert (await call_api("key-a")).headers["x-ratelimit-remaining"] == "899"
    assert (await call_api("key-a", "/usage")).json()["month"]["remaining"] == 100_000 - 101


async def test_monthly_quota_resets_on_first_of_month(example, call_api, clock):
    for _ in range(10):
        await example.limiter.hit(example.PLANS["free"], key=1, cost=100, name="api")
        clock.advance(60)
    seconds_until_february = 16 * 24 * 3600 - 600
    error = (await call_api("key-a")).json()["error"]
    assert (error["type"], error["retryAfter"]) == ("quota_exceeded", seconds_until_february)
    assert (await call_api("key-a", "/usage")).json()["month"]["remaining"] == 0
    clock.advance(seconds_until_february - 1)
    assert (await call_api("key-a")).status_code == 429
    clock.advance(1)
    assert (await call_api("key-a")).status_code == 200


async def test_usage_endpoint_reports_without_charging(call_api):
    await call_api("key-a")
    await call_api("key-a", "/usage")
    assert (await call_api("key-a", "/usage")).json() == {
        "plan": "free",
        "minute": {"limit": 100, "remaining": 99, "resetAfter": 60},
        "month": {"limit": 1000, "remaining": 999, "resetAfter": 16 * 24 * 3600},
    }
