"""A request that no middleware wraps is finished once, whichever decorator adds to it."""

import pytest
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from ratelimit_asgi import Charge, Concurrency
from tests.support.asgi import build_scope, get_repeated_statuses, send_request
from tests.support.polling import wait_until_async


def fail_commit():
    yield
    raise HTTPException(409)


async def test_helper_count_if_receives_status_of_route(limiter):
    app = FastAPI()

    @limiter.limit("2/minute", count_if=lambda status: status == 401)
    async def verify_password(request): ...

    @app.get("/")
    @limiter.limit("100/minute")
    async def log_in(request: Request, response: Response):
        await verify_password(request)
        response.status_code = 401

    assert await get_repeated_statuses(app, 3) == [401, 401, 429]


@pytest.mark.parametrize("calls_helper", [False, True])
async def test_error_after_endpoint_has_headers_and_releases_slot(limiter, calls_helper):
    app = FastAPI()

    @limiter.limit(Concurrency(1))
    async def hold_slot(request): ...

    @app.get("/", dependencies=[Depends(fail_commit, scope="function")])
    @limiter.limit("100/minute")
    async def endpoint(request: Request):
        if calls_helper:
            await hold_slot(request)
        return JSONResponse({})

    responses = [await send_request(app) for _ in range(2)]
    assert [(response.status, response.remaining) for response in responses] == (
        [(409, 0), (409, 0)] if calls_helper else [(409, 99), (409, 98)]
    )


async def test_helper_in_stream_joins_charge_and_releases_slot(limiter):
    app = FastAPI()

    @limiter.limit(Concurrency(1))
    async def hold_slot(request): ...

    @app.get("/")
    @limiter.limit("100/minute")
    async def endpoint(request: Request):
        async def generate_body():
            await hold_slot(request)
            yield str(len(Charge.of(request).decision.parts))

        return StreamingResponse(generate_body())

    assert [(await send_request(app)).body for _ in range(2)] == [b"2", b"2"]


async def test_recursive_endpoint_is_charged_per_call(limiter):
    @limiter.limit("100/minute", cost=1)
    async def endpoint(request, depth=0):
        return JSONResponse({}) if depth else await endpoint(request, 1)

    response = await send_request(Starlette(routes=[Route("/", endpoint)]))
    assert (response.status, response.remaining) == (200, 98)


async def test_reused_scope_starts_new_charge(limiter):
    app, scope, messages = FastAPI(), build_scope(method="GET"), []

    @app.get("/")
    @limiter.limit("100/minute")
    async def endpoint(request: Request):
        return len(Charge.of(request).decision.parts)

    async def send(message):
        messages.append(message)

    for _ in range(2):
        await app(scope, None, send)
    assert [message["body"] for message in messages[1::2]] == [b"1", b"1"]


async def test_reset_after_response_clears_counter(limiter):
    app, requests = FastAPI(), []

    @app.get("/")
    @limiter.limit("1/minute", name="page", key=lambda request: "a")
    async def endpoint(request: Request):
        requests.append(request)

    async def has_capacity():
        return (await limiter.peek("1/minute", "a", name="page")).allowed

    assert await get_repeated_statuses(app, 2) == [200, 429]
    Charge.of(requests[0]).reset()
    await wait_until_async(has_capacity)
