"""Behaviour during a Redis outage, and conditions that must not be treated as an outage."""

import asyncio
import logging
import resource
import time
from collections import Counter
from urllib.parse import urlsplit

import pytest
from redis import Redis

from ratelimit_asgi import Limiter
from tests.support.asgi import get_repeated_statuses, send_request
from tests.support.http import open_connection
from tests.support.load import LoadGenerator
from tests.support.polling import wait_until_async
from tests.support.proxy import TcpProxy
from tests.support.servers import RedisServer, run_uvicorn_process

THREE_ADMITTED_TWO_REFUSED = [200, 200, 200, 429, 429]


def get_log_entries(caplog):
    records = [record for record in caplog.records if record.name == "ratelimit_asgi"]
    return [(record.levelname, record.getMessage()) for record in records]


@pytest.fixture
def faults(redis_process, redis_admin):
    """Maps each fault to functions that inject and clear it, and to its expected log message."""
    return {
        "killed": (redis_process.kill, redis_process.start, "ConnectionError"),
        "suspended": (redis_process.suspend, redis_process.resume, "no reply within 0.25 s"),
        "out of memory": (
            lambda: redis_admin.config_set("maxmemory", 1),
            lambda: redis_admin.config_set("maxmemory", 0),
            "maxmemory",
        ),
        "too few replicas": (
            lambda: redis_admin.config_set("min-replicas-to-write", 1),
            lambda: redis_admin.config_set("min-replicas-to-write", 0),
            "NOREPLICAS",
        ),
    }


@pytest.mark.parametrize("fault", ["killed", "suspended", "out of memory", "too few replicas"])
async def test_fault_under_load_causes_single_logged_outage(
    make_instance, redis_process, redis_admin, faults, fault, caplog
):
    inject_fault, clear_fault, expected_message = faults[fault]
    instance = make_instance(redis_process.url, "20/hour")
    async with LoadGenerator(instance) as load:
        await asyncio.to_thread(inject_fault)
        await wait_until_async(lambda: instance.events)
        await asyncio.sleep(1.3)  # The cached refusal expires, and two probes fail.
        await asyncio.to_thread(clear_fault)
        await load.wait_for_recovery()
        key_count_at_recovery = redis_admin.dbsize()
    assert redis_admin.dbsize() > key_count_at_recovery
    # Redis admits 20, the fallback store 20, and a Redis that restarted empty another 20.
    load.assert_single_outage(max_admitted=60 if fault == "killed" else 40)
    [(_, outage_message), (_, recovery_message)] = get_log_entries(caplog)
    assert f"Cannot use Redis at 127.0.0.1:{redis_process.port}" in outage_message
    assert expected_message in outage_message
    assert "recovered after" in recovery_message


@pytest.mark.parametrize("is_connected", [False, True], ids=["connecting", "connected"])
@pytest.mark.parametrize("fault", ["killed", "suspended"])
async def test_limits_apply_during_outage_and_return_to_redis(
    make_instance, redis_process, faults, fault, is_connected
):
    inject_fault, clear_fault, _ = faults[fault]
    instance, other_instance = make_instance(redis_process.url), make_instance(redis_process.url)
    if is_connected:
        await send_request(instance.app, peer="192.0.2.9")
    inject_fault()
    assert await get_repeated_statuses(instance.app, 5) == THREE_ADMITTED_TWO_REFUSED
    assert (await instance.limiter.hit("1/minute", key="a")).degraded
    await asyncio.to_thread(clear_fault)
    await wait_until_async(lambda: instance.has_recovered)
    responses = [
        await send_request(app, peer="192.0.2.2") for app in [instance.app, other_instance.app] * 3
    ]
    assert [response.status for response in responses] == [200] * 3 + [429] * 3
    assert not (await instance.limiter.hit("1/minute", key="a")).degraded


async def test_only_first_request_waits_for_suspended_redis(make_instance, redis_process):
    instance = make_instance(redis_process.url)
    redis_process.suspend()
    first_request = asyncio.create_task(send_request(instance.app), eager_start=True)
    assert asyncio.create_task(send_request(instance.app, "/free"), eager_start=True).done()
    assert not first_request.done()
    await first_request
    assert asyncio.create_task(send_request(instance.app), eager_start=True).done()


async def test_allow_policy_admits_every_request(make_instance, redis_process, caplog):
    redis_process.kill()
    instance = make_instance(redis_process.url, on_outage="allow")
    assert await get_repeated_statuses(instance.app, 5) == [200] * 5
    assert (await instance.limiter.hit("1/minute", key="a")).degraded
    assert "admitting every request" in caplog.text


async def test_refuse_policy_responds_503_until_recovery(make_instance, redis_process):
    redis_process.kill()
    instance = make_instance(redis_process.url, on_outage="refuse")
    response = await send_request(instance.app)
    assert (response.status, response.headers["retry-after"]) == (503, "1")
    assert (await send_request(instance.app, "/free")).status == 200
    decision = await instance.limiter.hit("1/minute", key="a")
    assert (decision.allowed, decision.degraded) == (False, True)
    redis_process.start()
    await wait_until_async(lambda: instance.has_recovered)
    assert await get_repeated_statuses(instance.app, 5) == THREE_ADMITTED_TWO_REFUSED


@pytest.mark.parametrize("credentials", [":wrong-secret@", "nobody:wrong-secret@", ""])
async def test_wrong_password_is_logged_as_error(make_instance, caplog, credentials):
    with RedisServer("--requirepass", "right-secret") as server:
        instance = make_instance(f"redis://{credentials}127.0.0.1:{server.port}", timeout=5)
        assert await get_repeated_statuses(instance.app, 5) == THREE_ADMITTED_TWO_REFUSED
    [(level, message)] = get_log_entries(caplog)
    assert level == "ERROR"
    assert "wrong or missing password" in message
    assert "secret" not in message


async def test_selected_store_is_logged_once(make_instance, redis_process, caplog):
    caplog.set_level(logging.INFO, "ratelimit_asgi")
    await get_repeated_statuses(make_instance(redis_process.url, timeout=5).app, 2)
    assert get_log_entries(caplog) == [
        ("INFO", f"Counting requests in Redis at 127.0.0.1:{redis_process.port}.")
    ]


@pytest.mark.parametrize("is_connected", [False, True], ids=["connecting", "connected"])
@pytest.mark.parametrize(("stall_count", "stall_seconds"), [(1, 2.2), (3, 0.3), (25, 0.03)])
async def test_stalled_event_loop_causes_no_outage(
    make_instance, redis_process, is_connected, stall_count, stall_seconds
):
    instance = make_instance(redis_process.url)
    if is_connected:
        await send_request(instance.app, peer="192.0.2.9")
    request = asyncio.create_task(send_request(instance.app), eager_start=True)
    for _ in range(stall_count):
        await asyncio.sleep(0)
        if not request.done():
            time.sleep(stall_seconds)
    assert (await request).status == 200
    assert instance.event_names == []


async def test_suspended_redis_times_out_on_continuously_stalled_loop(make_instance, redis_process):
    instance = make_instance(redis_process.url)
    await send_request(instance.app)
    redis_process.suspend()
    request = asyncio.create_task(send_request(instance.app), eager_start=True)
    for _ in range(15):
        time.sleep(0.07)
        await asyncio.sleep(0)
    assert request.done()


async def test_request_burst_causes_no_outage(make_instance, redis_process):
    instance = make_instance(redis_process.url, "100/minute")
    responses = await asyncio.gather(*[send_request(instance.app) for _ in range(2000)])
    assert Counter(response.status for response in responses) == {200: 100, 429: 1900}
    assert instance.event_names == []


async def test_2000_concurrent_connections_admit_exact_amount(redis_process):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    barrier = asyncio.Barrier(2000)

    async def get_status(port):
        async with open_connection(port) as get_path:
            await barrier.wait()
            return (await get_path("/redis/")).status

    flags = "--timeout-keep-alive", "60"
    with run_uvicorn_process(
        "tests.integration.apps.workers:app", *flags, env={"TEST_STORE": redis_process.url}
    ) as url:
        statuses = await asyncio.gather(*[get_status(urlsplit(url).port) for _ in range(2000)])
    assert Counter(statuses) == {200: 100, 429: 1900}


async def test_check_that_times_out_while_connecting_is_never_sent(make_instance, redis_process):
    async with TcpProxy(redis_process.port) as proxy:
        proxy.reply_delay = 0.4
        instance = make_instance(proxy.url)
        assert (await instance.limiter.hit("5/minute", key="a")).degraded
        proxy.reply_delay = 0
        await wait_until_async(lambda: instance.has_recovered)
        decision = await instance.limiter.hit("5/minute", key="a")
    # Only the second hit was charged in Redis.
    assert (decision.remaining, decision.degraded) == (4, False)


async def test_check_with_lost_reply_is_not_resent(make_instance, redis_process):
    async with TcpProxy(redis_process.port) as proxy:
        instance = make_instance(f"{proxy.url}?retry_on_timeout=yes", timeout=5)
        await instance.limiter.hit("9/minute", key="a")
        proxy.replies_before_drop = 0
        assert (await instance.limiter.hit("9/minute", key="a")).degraded
        await wait_until_async(lambda: instance.has_recovered)
        assert (await instance.limiter.peek("9/minute", key="a")).remaining == 7


async def test_every_key_has_ttl_after_connection_drop_at_any_reply(redis_process, redis_admin):
    for reply_count in range(4):
        redis_admin.script_flush()
        async with TcpProxy(redis_process.port) as proxy:
            proxy.replies_before_drop = reply_count
            await Limiter(proxy.url, timeout=5).hit("5/minute; 500/hour", key=reply_count)
    assert redis_admin.dbsize() >= 2
    assert -1 not in [redis_admin.pttl(key) for key in redis_admin.scan_iter()]


async def test_reply_to_cancelled_request_is_discarded(make_instance, redis_process):
    async with TcpProxy(redis_process.port) as proxy:
        instance = make_instance(proxy.url, "5/minute", timeout=5)
        assert await get_repeated_statuses(instance.app, 5) == [200] * 5
        proxy.reply_delay = 0.1
        cancelled_request = asyncio.create_task(send_request(instance.app))
        await asyncio.sleep(0.02)
        assert cancelled_request.cancel()
        response = await send_request(instance.app, peer="192.0.2.2")
    assert (response.status, response.headers["x-ratelimit-remaining"]) == (200, "4")
    assert instance.event_names == []


async def test_flushed_script_is_reloaded(make_instance, redis_process, redis_admin):
    instance = make_instance(redis_process.url, timeout=5)
    earlier_statuses = await get_repeated_statuses(instance.app, 2)
    redis_admin.script_flush()
    assert earlier_statuses + await get_repeated_statuses(instance.app, 2) == [200, 200, 200, 429]
    assert instance.event_names == []


async def test_closed_idle_connection_causes_no_outage(make_instance, redis_process, redis_admin):
    instance = make_instance(redis_process.url, timeout=5)
    earlier_statuses = await get_repeated_statuses(instance.app, 2)
    assert redis_admin.client_kill_filter(_type="normal", skipme=True) == 1
    await asyncio.sleep(0.05)
    assert earlier_statuses + await get_repeated_statuses(instance.app, 2) == [200, 200, 200, 429]
    assert instance.event_names == []


async def test_demoted_primary_triggers_reconnect_to_new_primary(
    make_instance, redis_process, redis_admin
):
    with RedisServer() as new_primary, Redis(port=new_primary.port) as new_admin:
        async with TcpProxy(redis_process.port) as proxy:
            instance = make_instance(proxy.url, timeout=5)
            await send_request(instance.app)
            redis_admin.replicaof("127.0.0.1", new_primary.port)
            proxy.target_port = new_primary.port
            statuses = await get_repeated_statuses(instance.app, 5, "192.0.2.2")
            assert statuses == THREE_ADMITTED_TWO_REFUSED
            await wait_until_async(lambda: instance.has_recovered)
            await send_request(instance.app, peer="192.0.2.3")
        assert len(new_admin.keys("*192.0.2.3*")) == 1
    assert instance.event_names == ["Outage", "Recovery"]


async def test_corrupt_key_degrades_only_its_check(
    make_instance, redis_process, redis_admin, caplog
):
    instance = make_instance(redis_process.url, timeout=5)
    await instance.limiter.hit("5/minute", key="a")
    redis_admin.set(redis_admin.randomkey(), "not a hash")
    decisions = await asyncio.gather(*[instance.limiter.hit("5/minute", key=key) for key in "bacd"])
    assert [decision.degraded for decision in decisions] == [False, True, False, False]
    assert instance.event_names == []
    assert "WRONGTYPE" in caplog.text


async def test_reset_between_outages_clears_fallback_counter():
    with RedisServer() as server:
        limiter = Limiter(server.url)
        server.kill()
        assert [(await limiter.hit("1/hour", "a")).allowed for _ in range(2)] == [True, False]
        server.start()
        while (await limiter.peek("1/hour", "a")).degraded:
            await asyncio.sleep(0.05)
        await limiter.reset("1/hour", "a")
        server.kill()
        decision = await limiter.hit("1/hour", "a")
        assert (decision.allowed, decision.degraded) == (True, True)
