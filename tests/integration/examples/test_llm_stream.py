"""examples/llm_stream.py."""

import asyncio
from contextlib import AsyncExitStack

import httpx2
import pytest

from ratelimit_asgi import Concurrency
from tests.support.asgi import create_httpx_client
from tests.support.polling import wait_until_async
from tests.support.servers import run_uvicorn_thread

USER_A, USER_B = {"Authorization": "Bearer key-a"}, {"Authorization": "Bearer key-b"}


@pytest.fixture
def example(load_example):
    return load_example("llm_stream")


@pytest.fixture
def request_completion(example):
    async def post_prompt(prompt="", max_tokens=500, headers=USER_A):
        async with create_httpx_client(example.app, headers=headers) as client:
            return await client.post("/complete", json={"prompt": prompt, "max_tokens": max_tokens})

    return post_prompt


async def get_used_tokens(example):
    decision = await example.limiter.peek(example.TOKENS, key="user-a", name="tokens")
    return [part.limit - part.remaining for part in decision.parts]


async def test_max_tokens_are_reserved_and_actual_count_is_settled(example, request_completion):
    response = await request_completion("one two three")
    assert response.text == "one two three "
    assert '"tokens 10000/minute";a=9497' in response.headers["ratelimit"]
    assert await get_used_tokens(example) == [6, 6]


async def test_request_and_token_limits_are_charged_atomically(example, request_completion):
    await request_completion("one")
    assert (await request_completion(max_tokens=9_999)).json()["error"]["retryAfter"] == 60
    assert [(await request_completion()).status_code for _ in range(19)] == [200] * 19
    assert (await request_completion("refused")).status_code == 429
    assert await get_used_tokens(example) == [2, 2]
    assert (await request_completion(headers=USER_B)).status_code == 200


async def test_invalid_requests_are_not_charged(example, request_completion):
    assert (await request_completion("one", max_tokens=-5)).status_code == 422
    response = await request_completion("one", headers={"Authorization": "Bearer unknown"})
    assert response.status_code == 401
    response = await request_completion("one", max_tokens=10**30)
    assert response.json()["error"]["retryAfter"] is None
    assert await get_used_tokens(example) == [0, 0]


async def test_daily_quota_resets_at_midnight(request_completion, clock):
    for _ in range(10):
        assert (await request_completion("word " * 9_999, max_tokens=1)).status_code == 200
        clock.advance(60)
    error = (await request_completion()).json()["error"]
    assert (error["type"], error["retryAfter"]) == ("quota_exceeded", 24 * 3600 - 600)
    clock.advance(error["retryAfter"])
    assert (await request_completion()).status_code == 200


async def test_third_stream_is_refused_and_disconnect_settles_open_streams(example):
    async def generate_and_block(question):
        yield "one two "
        await asyncio.Future()

    async def open_stream(headers):
        stream = client.stream("POST", "/complete", json={"prompt": "a b c"}, headers=headers)
        return await streams.enter_async_context(stream)

    async def is_released_and_settled():
        slots = await example.limiter.peek(Concurrency(2), key="user-a", name="streams")
        return slots.remaining == 2 and await get_used_tokens(example) == [8, 8]

    example.generate_tokens = generate_and_block
    with run_uvicorn_thread(example.app) as url:
        async with httpx2.AsyncClient(base_url=url, timeout=20) as client:
            async with AsyncExitStack() as streams:
                responses = [await open_stream(user) for user in [USER_A] * 3 + [USER_B]]
                assert [response.status_code for response in responses] == [200, 200, 429, 200]
                assert b"concurrency_exceeded" in await responses[2].aread()
                assert await get_used_tokens(example) == [1006, 1006]
            await wait_until_async(is_released_and_settled)


async def test_disconnect_under_backpressure_settles_stream(example):
    chunk_count = 0

    async def generate_large_chunks(question):
        nonlocal chunk_count
        while chunk_count < 400:
            chunk_count += 1
            yield "x" * 2**18

    async def is_settled():
        return await get_used_tokens(example) == [chunk_count, chunk_count]

    example.generate_tokens = generate_large_chunks
    with run_uvicorn_thread(example.app) as url:
        async with httpx2.AsyncClient(base_url=url, headers=USER_A, timeout=20) as client:
            async with client.stream("POST", "/complete", json={"prompt": ""}):
                await wait_until_async(lambda: chunk_count)
            await wait_until_async(is_settled)
