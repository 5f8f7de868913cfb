"""`count_if`: a request is charged up front, and refunded if its status does not count."""

import asyncio

import pytest
from starlette.exceptions import HTTPException

from ratelimit_asgi import Charge, Concurrency, Rule
from tests.support.markers import on_integrations, on_real_stores, on_response_aware_store_pairs
from tests.support.polling import wait_until_async
from tests.support.routes import get_token_count

pytestmark = on_response_aware_store_pairs


def is_error_status(status):
    return status >= 400


async def test_only_matching_statuses_are_counted(make_route):
    route = make_route(Rule("2/minute", count_if=is_error_status), Rule("99/minute"))
    assert await route.get_statuses(3) == [200] * 3
    assert await route.get_statuses(3, status=401) == [401, 401, 429]
    assert (await route.send_request()).status == 429


async def test_count_if_receives_http_exception_status_or_500(make_route):
    statuses, errors = [], [ZeroDivisionError(), HTTPException(403)]

    async def raise_error(request):
        raise errors.pop()

    async def record_status(status):
        statuses.append(status)

    route = make_route(Rule("1/minute; 1/hour", count_if=record_status), respond=raise_error)
    await route.send_request()
    with pytest.raises(ZeroDivisionError):
        await route.send_request()
    assert statuses == [403, 500]


@on_real_stores
@on_integrations("middleware")
async def test_concurrent_requests_cannot_exceed_limit(make_route):
    route = make_route(Rule("3/minute", count_if=is_error_status))
    exchanges = [route.send_request(block="login", status=401) for _ in range(40)]
    await wait_until_async(lambda: sum(exchange.task.done() for exchange in exchanges) >= 37)
    route.unblock("login")
    statuses = sorted(exchange.status for exchange in await asyncio.gather(*exchanges))
    assert statuses == [401] * 3 + [429] * 37


async def test_count_if_exception_propagates_and_releases_slot(make_route):
    route = make_route(Rule("9/minute", count_if=lambda status: 1 / 0), Rule(Concurrency(1)))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            await route.send_request()


@pytest.mark.parametrize("after_response", [False, True])
async def test_charge_reset_clears_only_count_if_rules(make_route, after_response):
    charges = []

    async def log_in(request):
        if "status" not in request.query_params:
            charges.append(Charge.of(request))
            if not after_response:
                charges[0].reset()

    rules = Rule("3/minute", count_if=is_error_status), Rule("6/minute")
    route = make_route(*rules, respond=log_in)
    await route.get_statuses(2, status=401)
    await route.send_request()
    if after_response:
        await asyncio.to_thread(charges[0].reset)
    assert await route.get_statuses(3, status=401) == [401] * 3
    assert (await route.send_request()).headers["ratelimit"].count("a=0") == 2


async def test_uncounted_request_is_not_settled(make_route):
    async def settle_charge(request):
        Charge.of(request).settle(30)

    rule = Rule("100/minute", cost=get_token_count, count_if=lambda status: status < 500)
    route = make_route(rule, respond=settle_charge)
    await route.send_request(tokens=10, status=503)
    await route.send_request(tokens=10)
    assert (await route.send_request(tokens=1)).remaining == 69
