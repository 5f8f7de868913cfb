"""Each test fails if a library renames a private name that `_support/introspection.py` uses."""

import ast
import asyncio
from contextlib import AsyncExitStack
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request, WebSocket
from redis.asyncio import Connection
from redis.exceptions import ConnectionError as RedisConnectionError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, Response

from ratelimit_asgi._support import introspection
from tests.support.apps import add_route
from tests.support.asgi import build_scope, minimal_app, send_request


def parse_functions(module):
    # Parsed rather than imported, because the servers' modules can conflict in one process.
    tree = ast.parse(Path(find_spec(module).origin).read_text())
    return {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize(
    ("module", "function", "expected_source"),
    [
        ("uvicorn._subprocess", "subprocess_started", "config."),
        ("uvicorn.config", "use_subprocess", "self.workers"),
        ("gunicorn.arbiter", "spawn_worker", "self.cfg"),
        ("hypercorn.asyncio.run", "asyncio_worker", "config"),
        ("granian.server.mp", "_spawn_asgi_asyncio_lifespan_worker", "worker_id"),
    ],
)
def test_server_starts_workers_in_expected_function(module, function, expected_source):
    assert expected_source in ast.unparse(parse_functions(module)[function])


def test_process_without_server_has_no_run_token():
    assert introspection.get_server_run_token() is None


async def test_calling_objects_are_found_across_call_next():
    app = FastAPI()
    for _ in range(2):
        app.middleware("http")(lambda request, call_next: call_next(request))
    cors_middleware = CORSMiddleware(app)

    @app.get("/")
    async def endpoint():
        return any(caller is cors_middleware for caller in introspection.iterate_calling_objects())

    assert (await asyncio.create_task(send_request(cors_middleware))).json is True


class SelfHandlingError(HTTPException):
    def __init__(self):
        self.detail, self.headers = "framework body", None

    @property
    def status_code(self):
        introspection.set_default_exception_handler(
            self, lambda *_: PlainTextResponse("custom body")
        )
        return 429


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
async def test_exception_can_register_default_handler(framework):
    async def endpoint(request: Request):
        raise SelfHandlingError

    app = framework()
    add_route(app, "/", endpoint)
    assert (await send_request(app)).body == b"custom body"


async def test_route_exit_callback_runs_after_response():
    app, events = FastAPI(), []

    async def record_exit(*exc_info):
        events.append(exc_info)

    @app.get("/")
    async def endpoint(request: Request):
        events.append(introspection.has_route_exit_stack())
        stack = request.scope[introspection.ROUTE_EXIT_STACK_KEY]
        introspection.push_exit_callback(stack, record_exit)

    async def send(message):
        events.append(message["type"])

    await app(build_scope(method="GET"), None, send)
    assert events == [True, "http.response.start", "http.response.body", (None, None, None)]


async def test_route_exit_callback_runs_without_private_push_method():
    errors, error = [], ZeroDivisionError()

    async def record_exit(error_type, error, traceback):
        errors.append(error)

    with pytest.raises(ZeroDivisionError):
        async with AsyncExitStack() as stack:
            public_stack = SimpleNamespace(push_async_exit=stack.push_async_exit)
            introspection.push_exit_callback(public_stack, record_exit)
            assert errors == []
            raise error
    assert errors == [error]


@pytest.mark.parametrize(
    ("connection_class", "message"),
    [(Request, {"type": "http.request"}), (WebSocket, {"type": "websocket.connect"})],
)
async def test_connection_reads_from_wrapped_receive(connection_class, message):
    async def receive_message():
        return message

    connection = connection_class(
        build_scope(type=message["type"].partition(".")[0]), "original", None
    )
    introspection.wrap_receive(connection, {"original": receive_message}.get)
    assert await connection.receive() is message


def test_clear_cached_headers_exposes_replaced_raw_headers():
    response = Response()
    response.headers["old"] = "1"
    response.raw_headers = [(b"new", b"1")]
    introspection.clear_cached_headers(response)
    assert dict(response.headers) == {"new": "1"}


@pytest.mark.parametrize(("app_headers", "expected"), [([], "B, C"), (["A"], "A, B, C")])
async def test_cors_exposed_headers_are_added_once(app_headers, expected):
    cors = CORSMiddleware(minimal_app, ["*"], expose_headers=app_headers)
    for _ in range(2):
        introspection.add_cors_exposed_headers(cors, "B, C")
    response = await send_request(cors, headers={"origin": "https://shop.test"})
    assert response.headers["access-control-expose-headers"] == expected


async def test_aborting_redis_transport_fails_pending_read(redis_server):
    connection = Connection(host="127.0.0.1", port=redis_server.port)
    await connection.connect()
    await connection.send_command("BLPOP", "empty-list", 2)
    introspection.get_redis_transport(connection).abort()
    with pytest.raises(RedisConnectionError):
        await connection.read_response()
    await connection.disconnect()
