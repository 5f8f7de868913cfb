"""The decorator on each type of endpoint, and combined with other decorators."""

import asyncio
import threading
from collections.abc import AsyncIterable
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated

import anyio
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Request, Response, WebSocket
from fastapi.responses import PlainTextResponse, StreamingResponse
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, requires
from starlette.endpoints import HTTPEndpoint, WebSocketEndpoint
from starlette.routing import Route, Router, WebSocketRoute

from ratelimit_asgi import ConfigError, LeakyBucket, Limiter, Rule
from tests.support.apps import add_route, wrap_function
from tests.support.asgi import get_statuses, open_websocket, send_request

if TYPE_CHECKING:
    from decimal import Context

JSON_HEADERS = {"content-type": "application/json"}


class Order(BaseModel):
    item: str


def cache_result(function):
    results = []

    @wraps(function)
    async def wrapper(*args, **kwargs):
        if not results:
            results.append(await function(*args, **kwargs))
        return results[0]

    return wrapper


async def test_function_can_be_routed_with_and_without_limit(limiter):
    async def endpoint(request):
        return PlainTextResponse("ok")

    app = Starlette(
        routes=[Route("/unlimited", endpoint), Route("/a", limiter.limit("1/minute")(endpoint))]
    )
    limited_endpoint = limiter.limit("1/minute")(endpoint)
    app.add_route("/b", limited_endpoint)
    assert await get_statuses(app, "/unlimited", "/unlimited") == [200, 200]
    assert await get_statuses(app, "/a", "/a", "/b", "/b") == [200, 429, 200, 429]


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
async def test_cached_responses_are_counted(limiter, framework):
    app, calls = framework(), []

    @limiter.limit("2/minute")
    @cache_result
    async def endpoint(request: Request):
        calls.append(request)
        return PlainTextResponse("ok")

    add_route(app, "/", endpoint)
    responses = [await send_request(app) for _ in range(3)]
    actual = [(response.status, response.remaining) for response in responses]
    assert actual == [(200, 1), (200, 0), (429, 0)]
    assert len(calls) == 1


def build_endpoints():
    """Return endpoints by name. Their signatures differ, and each returns `[item, quantity]`."""

    async def without_request(order: Order, quantity: int):
        return [order.item, quantity]

    def sync_function(order: Order, quantity: int):
        return [order.item, quantity]

    async def request_named_req(req: Request, order: Order):
        return [order.item, int(req.query_params["quantity"])]

    async def body_named_request(request: Order, quantity: int):
        return [request.item, quantity]

    async def colliding_parameter_names(
        connection: Order, response: Annotated[int, Depends(lambda: 7)]
    ):
        return [connection.item, response]

    async def string_annotations(order: "Order", quantity: "int") -> "list[str | int]":  # noqa: UP037
        return [order.item, quantity]

    async def type_checking_only(order: Order, quantity: int, other: Context = Depends(lambda: 1)):
        return [order.item, quantity]

    async def keyword_only(*, order: Order, quantity: int = 0):
        return [order.item, quantity]

    async def with_extra(extra: int, order: Order, quantity: int):
        return [order.item, quantity * extra]

    class Shop:
        async def method(self, order: Order, quantity: int):
            return [order.item, quantity]

        async def __call__(self, order: Order, quantity: int):
            return [order.item, quantity]

    class SyncShop:
        def __call__(self, order: Order, quantity: int):
            return [order.item, quantity]

    functions = [
        without_request,
        sync_function,
        request_named_req,
        body_named_request,
        colliding_parameter_names,
    ]
    functions += [string_annotations, type_checking_only, keyword_only]
    return {function.__name__: function for function in functions} | {
        "bound_method": Shop().method,
        "callable": Shop(),
        "sync_callable": SyncShop(),
        "partial": partial(with_extra, 1),
        "partial_of_callable": partial(Shop()),
        "wrapped": wrap_function(without_request),
    }


@pytest.mark.parametrize("endpoint_name", build_endpoints())
async def test_decorator_preserves_arguments_and_openapi_schema(limiter, endpoint_name):
    app, unlimited_app = FastAPI(), FastAPI()
    app.post("/")(limiter.limit("1/minute")(build_endpoints()[endpoint_name]))
    unlimited_app.post("/")(build_endpoints()[endpoint_name])
    post_order = partial(
        send_request, app, "/?quantity=7", "POST", body=b'{"item": "tea"}', headers=JSON_HEADERS
    )
    first, second = await post_order(), await post_order()
    assert (first.status, first.json, first.remaining, second.status) == (200, ["tea", 7], 0, 429)
    assert app.openapi() == unlimited_app.openapi()


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
async def test_instance_class_and_static_methods_are_limited(limiter, framework):
    limit = limiter.limit("1/minute")

    class Pages:
        @limit
        def method(self, request: Request):
            return PlainTextResponse(type(self).__name__)

        @limit
        @classmethod
        async def class_method(cls, request: Request):
            return PlainTextResponse(cls.__name__)

        @limit
        @staticmethod
        async def static_method(request: Request):
            return PlainTextResponse("Pages")

    app = framework()
    for name in "method", "class_method", "static_method":
        add_route(app, f"/{name}", getattr(Pages(), name))
        assert (await send_request(app, f"/{name}")).body == b"Pages"
        assert (await send_request(app, f"/{name}")).status == 429


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
async def test_blocking_endpoint_runs_in_worker_thread(limiter, framework):
    app, entered, released = framework(), threading.Event(), threading.Event()

    @limiter.limit("1/minute")
    def blocking_endpoint(request: Request):
        entered.set()
        return PlainTextResponse(str(released.wait(20)))

    async def async_endpoint(request: Request):
        return PlainTextResponse("ok")

    for endpoint in blocking_endpoint, async_endpoint:
        add_route(app, f"/{endpoint.__name__}", endpoint)
    blocked_task = asyncio.create_task(send_request(app, "/blocking_endpoint"))
    await asyncio.to_thread(entered.wait, 20)
    assert await get_statuses(app, "/async_endpoint", "/blocking_endpoint") == [200, 429]
    released.set()
    assert (await blocked_task).body == b"True"


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize(
    ("options", "body"),
    [
        ({}, b'"0"\n"1"\n"2"\n'),
        ({"response_class": StreamingResponse}, b"012"),
        ({"response_class": EventSourceResponse}, b'data: "0"\n\ndata: "1"\n\ndata: "2"\n\n'),
    ],
    ids=["lines", "raw", "events"],
)
async def test_refused_generator_endpoint_does_not_start(limiter, is_async, options, body):
    app, starts = FastAPI(), []

    def generate_sync():
        starts.append(1)
        yield from "012"

    async def generate_async() -> AsyncIterable[str]:
        for item in generate_sync():
            yield item

    limit = limiter.limit("1/minute")
    app.get("/", **options)(limit(generate_async if is_async else generate_sync))
    first, second = await send_request(app), await send_request(app)
    assert (first.status, first.body, first.remaining) == (200, body, 0)
    assert (second.status, second.error["type"]) == (429, "rate_limit_exceeded")
    assert starts == [1]


async def test_generator_wrapped_into_response_is_limited(limiter):
    def stream_response(generator):
        @wraps(generator)
        async def wrapper(request):
            return StreamingResponse(generator(request))

        return wrapper

    @limiter.limit("1/minute")
    @stream_response
    async def endpoint(request):
        yield "ok"

    app = Starlette(routes=[Route("/", endpoint)])
    assert [(await send_request(app)).body, (await send_request(app)).status] == [b"ok", 429]


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
@pytest.mark.parametrize("amounts", [(2, 10), (10, 2)])
async def test_stacked_decorators_charge_atomically(limiter, framework, amounts):
    @limiter.limit(f"{amounts[0]}/minute", name=f"n{amounts[0]}", key=lambda _: "a")
    @limiter.limit(f"{amounts[1]}/minute", name=f"n{amounts[1]}", key=lambda _: "a")
    async def endpoint(request: Request):
        return PlainTextResponse("ok")

    app = framework()
    add_route(app, "/", endpoint)
    assert await get_statuses(app, *"/" * 5) == [200, 200, 429, 429, 429]
    assert (await limiter.peek("10/minute", key="a", name="n10")).remaining == 8


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
async def test_equal_limits_around_other_decorator_each_count_once(limiter, framework):
    @wrap_function
    @limiter.limit("2/minute")
    @wrap_function
    @limiter.limit("2/minute")
    async def endpoint(request: Request):
        return PlainTextResponse("ok")

    app = framework()
    add_route(app, "/", endpoint)
    responses = [await send_request(app) for _ in range(3)]
    actual = [(response.status, response.remaining) for response in responses]
    assert actual == [(200, 1), (200, 0), (429, 0)]


async def test_equal_limits_on_indirect_endpoints_each_count_once(limiter):
    @limiter.limit("2/minute")
    async def build_response(request):
        return PlainTextResponse("ok")

    class Page(HTTPEndpoint):
        @limiter.limit("2/minute", cost=1)
        @wrap_function
        @limiter.limit("2/minute", cost=1)
        async def get(self, request):
            return await build_response(request)

    stacked = limiter.limit("2/minute")(wrap_function(build_response))
    app = Starlette(routes=[Route("/class", Page), Route("/partial", partial(stacked))])
    for path in "/class", "/partial":
        assert await get_statuses(app, path, path, path) == [200, 200, 429]


async def test_decorators_of_two_limiters_both_apply(limiter):
    app = FastAPI()

    @app.get("/")
    @Limiter("memory://").limit("3/hour")
    @limiter.limit("1/minute")
    def endpoint(): ...

    first, second = await send_request(app), await send_request(app)
    assert (first.remaining, first.headers["ratelimit"].count(";a="), second.status) == (0, 2, 429)


async def test_limit_above_starlette_requires_counts_forbidden_requests(limiter):
    @limiter.limit("1/minute")
    @requires("member")
    def endpoint(request): ...

    app = Starlette(routes=[Route("/", endpoint)])
    assert await get_statuses(app, "/", "/", auth=AuthCredentials()) == [403, 429]


async def test_sync_endpoint_stays_sync_for_outer_decorators(limiter):
    def double_result(function):
        @wraps(function)
        def wrapper(**kwargs):
            return 2 * function(**kwargs)

        return wrapper

    app = FastAPI()

    @app.get("/")
    @double_result
    @limiter.limit(LeakyBucket("1/minute", queue=0))
    def endpoint(number: int):
        return number

    actual = [
        (await send_request(app, "/?number=2")).json,
        (await send_request(app, "/?number=2")).status,
    ]
    assert actual == [4, 429]


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
async def test_delayed_requests_to_sync_endpoint_occupy_no_thread(limiter, clock, framework):
    def endpoint(request: Request):
        return PlainTextResponse("ok")

    app = framework()
    add_route(app, "/delayed", limiter.limit(LeakyBucket("1/minute", queue=3))(endpoint))
    add_route(app, "/unlimited", endpoint)
    thread_limiter = anyio.to_thread.current_default_thread_limiter()
    original_tokens, thread_limiter.total_tokens = thread_limiter.total_tokens, 2
    try:
        async with asyncio.timeout(20):
            delayed_responses = asyncio.gather(*[send_request(app, "/delayed") for _ in range(4)])
            await asyncio.sleep(0.05)
            assert await get_statuses(app, "/unlimited", "/delayed") == [200, 429]
            clock.advance(180)
            assert [response.status for response in await delayed_responses] == [200] * 4
    finally:
        thread_limiter.total_tokens = original_tokens


async def test_class_based_endpoint_counts_each_method_separately(limiter):
    class Page(HTTPEndpoint):
        @limiter.limit("1/minute")
        async def get(self, request):
            return PlainTextResponse("ok")

        @limiter.limit("1/minute")
        def post(self, request):
            return PlainTextResponse("ok")

    app = Starlette(routes=[Route("/a", Page), Route("/b", Page)])
    statuses = await get_statuses(app, "/a", "POST /a", "/b", "HEAD /a", "POST /a")
    assert statuses == [200, 200, 200, 429, 429]


async def test_class_based_websocket_is_refused_at_handshake(limiter):
    class Chat(WebSocketEndpoint):
        @limiter.limit("1/minute")
        async def on_connect(self, websocket):
            await websocket.accept()

    app = Starlette(routes=[WebSocketRoute("/", Chat)])
    assert [(await open_websocket(app)).status for _ in range(2)] == [101, 429]


async def test_standalone_router_refuses_with_429(limiter):
    @limiter.limit("1/minute")
    def http_endpoint(request):
        return PlainTextResponse("ok")

    @limiter.limit("1/minute")
    async def websocket_endpoint(websocket: WebSocket):
        await websocket.accept()

    router = Router([Route("/", http_endpoint), WebSocketRoute("/", websocket_endpoint)])
    assert await get_statuses(router, "/", "/") == [200, 429]
    assert [(await open_websocket(router)).status for _ in range(2)] == [101, 429]


async def test_injected_response_and_background_tasks_are_preserved(limiter):
    app, task_calls = FastAPI(), []

    @app.get("/")
    @limiter.limit("1/minute")
    async def endpoint(response: Response, tasks: BackgroundTasks):
        response.status_code = 201
        response.set_cookie("a", "1")
        tasks.add_task(task_calls.append, 1)

    response = await send_request(app)
    assert (response.status, response.remaining, task_calls) == (201, 0, [1])
    assert response.headers["set-cookie"].startswith("a=1")


async def test_decorated_function_works_as_dependency(limiter):
    @limiter.limit("1/minute")
    def open_session():
        yield "open"

    app = FastAPI()
    app.get("/")(lambda value=Depends(open_session): value)
    assert [(await send_request(app)).json, (await send_request(app)).status] == ["open", 429]


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
async def test_rules_select_methods_and_paths_of_one_endpoint(limiter, framework):
    @limiter.limit(Rule("1/minute", methods="post"), Rule("2/minute", path="/big"))
    async def endpoint(request: Request):
        return PlainTextResponse("ok")

    app = framework()
    add_route(app, "/{name}", endpoint, methods=["GET", "POST"])
    statuses = await get_statuses(app, "POST /a", "POST /a", "/a", "/a", "/a")
    assert statuses == [200, 429, 200, 200, 200]
    assert await get_statuses(app, "/big", "/big", "/big") == [200, 200, 429]


async def test_call_without_request_raises_unless_disabled(limiter):
    @limiter.limit("1/minute")
    async def double_number(number):
        return 2 * number

    with pytest.raises(ConfigError, match="acquire"):
        await double_number(2)
    limiter.enabled = False
    assert await double_number(2) == 4
