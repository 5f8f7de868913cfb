"""`Concurrency` slots of WebSocket connections, on a real server."""

import asyncio

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from ratelimit_asgi import Concurrency, Rule
from tests.support.markers import on_all_integrations, on_stores
from tests.support.polling import wait_until_async
from tests.support.routes import count_waiters
from tests.support.servers import run_uvicorn_thread

pytestmark = [on_stores("redis"), on_all_integrations]


@pytest.fixture
def url(limiter, integration):
    async def handle_commands(websocket):
        await websocket.accept()
        async for command in websocket.iter_text():
            if command == "close":
                await websocket.close()
                break
            if command == "raise":
                raise ZeroDivisionError
            await websocket.send_text("pong")

    routes = {"WEBSOCKET /": [Rule(Concurrency(1, queue=1))]}
    app = integration.build_app_with_routes(limiter, routes, handle_websocket=handle_commands)
    with run_uvicorn_thread(app) as http_url:
        yield http_url.replace("http", "ws")


async def test_websocket_holds_slot_until_either_side_ends_it(url):
    websocket = await connect(url)
    for termination in ["close", "raise", "client close", "client abort"]:
        queued_handshake = asyncio.ensure_future(connect(url))
        await wait_until_async(count_waiters)
        with pytest.raises(InvalidStatus, match="429"):
            await connect(url)
        await websocket.send("ping")
        assert await websocket.recv() == "pong"
        match termination:
            case "client close":
                await websocket.close()
            case "client abort":
                websocket.transport.abort()
            case command:
                await websocket.send(command)
        with pytest.raises(ConnectionClosed):
            await websocket.recv()
        websocket = await queued_handshake
    await websocket.close()


async def test_disconnect_removes_handshake_from_queue(url):
    async with connect(url):
        queued_handshake = asyncio.ensure_future(connect(url))
        await wait_until_async(count_waiters)
        queued_handshake.cancel()
        await wait_until_async(lambda: not count_waiters(), timeout=10)
    async with connect(url) as websocket:
        await websocket.send("ping")
        assert await websocket.recv() == "pong"
