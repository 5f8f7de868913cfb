"""examples/chat.py, on a real server."""

import json
from contextlib import AsyncExitStack, suppress

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.support.polling import wait_until_async
from tests.support.servers import run_uvicorn_thread


@pytest.fixture
async def join_chat(load_example):
    async def open_websocket():
        return await stack.enter_async_context(connect(f"ws{url.removeprefix('http')}/chat"))

    with run_uvicorn_thread(load_example("chat").app) as url:
        async with AsyncExitStack() as stack:
            yield open_websocket


async def get_refusal_error(join_chat):
    with pytest.raises(InvalidStatus, match="429") as refused:
        await join_chat()
    return json.loads(refused.value.response.body)["error"]


async def wait_for_admission(join_chat):
    """Retry the handshake until the server has released a slot, and return the WebSocket."""
    websockets = []

    async def try_joining():
        with suppress(InvalidStatus):
            websockets.append(await join_chat())
        return websockets

    await wait_until_async(try_joining)
    return websockets[0]


async def test_eleventh_handshake_per_minute_is_refused(join_chat, clock):
    for _ in range(10):
        await (await wait_for_admission(join_chat)).close()
    error = await get_refusal_error(join_chat)
    assert (error["type"], error["retryAfter"]) == ("rate_limit_exceeded", 60)
    clock.advance(60)
    await wait_for_admission(join_chat)


async def test_fourth_open_websocket_is_refused_until_one_closes(join_chat, clock):
    websockets = [await join_chat() for _ in range(3)]
    clock.advance(3600)
    assert (await get_refusal_error(join_chat))["type"] == "concurrency_exceeded"
    websockets[0].transport.abort()
    await wait_for_admission(join_chat)
    assert (await get_refusal_error(join_chat))["type"] == "concurrency_exceeded"


async def test_websockets_of_one_client_share_message_limit(join_chat, clock):
    async def send_message(websocket, text):
        await websocket.send(text)
        return json.loads(await websocket.recv())

    first_websocket, second_websocket = await join_chat(), await join_chat()
    for text in "12345":
        assert await send_message(first_websocket, text) == {"text": text}
        assert json.loads(await second_websocket.recv()) == {"text": text}
    reply = await send_message(second_websocket, b"binary")
    assert reply == {"error": "rate_limit_exceeded", "retryAfter": 1}
    clock.advance(1)
    assert await send_message(second_websocket, "again") == {"text": "again"}
    assert json.loads(await first_websocket.recv()) == {"text": "again"}
