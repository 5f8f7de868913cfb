"""examples/login.py."""

import asyncio

import pytest

from ratelimit_asgi import keys
from tests.support.asgi import create_httpx_client
from tests.support.polling import wait_until_async

CORRECT_PASSWORD = "open sesame"


@pytest.fixture
def example(load_example):
    return load_example("login")


@pytest.fixture
def log_in(example):
    """A function that returns the status of a login or, for a 429, the error type."""

    async def post_credentials(password="wrong", username="user-a", address="192.0.2.1"):
        async with create_httpx_client(example.app, address) as client:
            response = await client.post(
                "/login", json={"username": username, "password": password}
            )
        return (
            response.json()["error"]["type"]
            if response.status_code == 429
            else response.status_code
        )

    return post_credentials


async def test_successful_login_is_not_counted_and_clears_failures(log_in):
    assert [await log_in(CORRECT_PASSWORD) for _ in range(5)] == [200] * 5
    assert [await log_in(), await log_in(), await log_in(CORRECT_PASSWORD)] == [401, 401, 200]
    assert [await log_in() for _ in range(4)] == [401, 401, 401, "banned"]


async def test_ban_refuses_correct_password_for_fifteen_minutes(log_in, clock):
    for _ in range(4):
        await log_in()
    clock.advance(899)
    assert await log_in(CORRECT_PASSWORD) == "banned"
    clock.advance(1)
    assert await log_in(CORRECT_PASSWORD) == 200


async def test_only_three_of_forty_concurrent_attempts_reach_endpoint(example, log_in):
    received_passwords, unblocked = [], asyncio.Event()

    async def block_verification(credentials):
        received_passwords.append(credentials.password)
        await unblocked.wait()

    example.verify_password = block_verification
    attempts = [asyncio.create_task(log_in(f"wrong {index}")) for index in range(40)]
    await wait_until_async(
        lambda: len(received_passwords) + sum(attempt.done() for attempt in attempts) == 40
    )
    unblocked.set()
    results = await asyncio.gather(*attempts)
    assert (len(received_passwords), results.count(401), results.count("banned")) == (3, 3, 37)


async def test_ban_affects_no_other_address_or_username(log_in):
    assert [await log_in() for _ in range(4)][-1] == "banned"
    assert await log_in(CORRECT_PASSWORD, address="192.0.2.2") == 200
    assert await log_in("swordfish", "user-b") == 200
    assert await log_in() == "banned"


async def test_username_variants_and_other_logins_do_not_reset_counter(log_in):
    assert [await log_in(username=name) for name in ["user-a", "User-A", " user-a "]] == [401] * 3
    assert await log_in("swordfish", "user-b") == 200
    assert await log_in(username="USER-A") == "banned"


async def test_address_limit_bounds_attempts_across_usernames(log_in):
    assert [await log_in(username=f"é{index}" * 500) for index in range(59)] == [401] * 59
    assert await log_in(CORRECT_PASSWORD) == 200
    assert await log_in(username="one more") == "rate_limit_exceeded"


async def test_unban_and_reset_allow_login(example, log_in):
    for _ in range(4):
        await log_in()
    key = keys.ip.of("192.0.2.1"), "user-a"
    await example.limiter.unban(key=key, name="login")
    await example.limiter.reset("3/minute", key=key, name="login")
    assert await log_in(CORRECT_PASSWORD) == 200


async def test_username_with_lone_surrogate_is_counted(example):
    body, content_type = rb'{"username": "\ud800", "password": "\ud800"}', "application/json"
    async with create_httpx_client(example.app, headers={"Content-Type": content_type}) as client:
        responses = [await client.post("/login", content=body) for _ in range(4)]
    assert [response.status_code for response in responses] == [401, 401, 401, 429]
