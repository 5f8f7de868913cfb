"""examples/gate.py, on a real server."""

import asyncio
import threading

import httpx2
import pytest

from tests.support.polling import wait_until_async
from tests.support.routes import count_waiters
from tests.support.servers import run_uvicorn_thread


@pytest.fixture
async def gate(load_example, queue_size):
    """A function that starts a request, the questions received, and a function to unblock them."""
    example = load_example("gate", QUEUE=str(queue_size))
    received_questions, unblocked = [], threading.Event()

    async def generate_answer(question):
        received_questions.append(question)
        await wait_until_async(unblocked.is_set)
        return question

    async def start_request(question):
        pending_count = len(received_questions) + count_waiters()
        task = asyncio.create_task(client.get("/ask", params={"question": question}))
        await wait_until_async(
            lambda: task.done() or len(received_questions) + count_waiters() > pending_count
        )
        return task

    example.generate_answer = generate_answer
    with run_uvicorn_thread(example.app) as url:
        async with httpx2.AsyncClient(base_url=url, timeout=20) as client:
            yield start_request, received_questions, unblocked.set


@pytest.mark.parametrize(
    ("queue_size", "expected_statuses"), [(1, [200, 200, 429, 429]), (3, [200] * 4)]
)
async def test_requests_are_served_in_order_up_to_queue_size(gate, expected_statuses):
    start_request, received_questions, unblock_endpoint = gate
    requests = [await start_request(question) for question in "abcd"]
    assert received_questions == ["a"]
    unblock_endpoint()
    responses = await asyncio.gather(*requests)
    assert [response.status_code for response in responses] == expected_statuses
    assert received_questions == list("abcd")[: expected_statuses.count(200)]


@pytest.mark.parametrize("queue_size", [2])
async def test_disconnected_waiter_is_never_served(gate):
    start_request, received_questions, unblock_endpoint = gate
    first_request, cancelled_request, last_request = [
        await start_request(question) for question in "abc"
    ]
    cancelled_request.cancel()
    await wait_until_async(lambda: count_waiters() == 1)
    unblock_endpoint()
    await asyncio.gather(first_request, last_request)
    assert received_questions == list("ac")
