"""Primary discovery and failover with Redis Sentinel."""

import pytest
from redis.asyncio.sentinel import Sentinel

from ratelimit_asgi.stores import RedisStore
from tests.support import topologies
from tests.support.asgi import get_repeated_statuses
from tests.support.load import LoadGenerator
from tests.support.polling import wait_until_async


@pytest.fixture(scope="module")
def shared_group():
    """A Sentinel group for the tests that cause no failover."""
    with topologies.run_sentinel_group() as group:
        yield group


def is_replica_promoted(group):
    return group.replica.port in {
        sentinel.admin.sentinel_master("main")["port"] for sentinel in group.sentinels
    }


@pytest.mark.parametrize("fault", ["kill", "suspend"])
async def test_primary_failure_under_load_causes_single_outage(make_instance, fault):
    with topologies.run_sentinel_group() as group:
        instance = make_instance(group.url, "20/hour")

        async with LoadGenerator(instance) as load:
            getattr(group.primary, fault)()
            await wait_until_async(lambda: is_replica_promoted(group), timeout=90)
            await load.wait_for_recovery()
            key_count_at_recovery = group.replica.admin.dbsize()
        assert group.replica.admin.dbsize() > key_count_at_recovery
    load.assert_single_outage(max_admitted=60)


async def test_manual_failover_causes_no_outage(make_instance):
    with topologies.run_sentinel_group() as group:
        instance, new_primary = make_instance(group.url, "20/hour"), group.replica.admin
        async with LoadGenerator(instance) as load:
            group.sentinels[0].admin.execute_command("sentinel", "failover", "main")
            await wait_until_async(lambda: is_replica_promoted(group))
            await wait_until_async(
                lambda: "cmdstat_evalsha" in new_primary.info("commandstats"), timeout=3
            )
    assert load.new_client_statuses.keys() == {200}
    assert load.repeat_client_statuses[200] <= 40
    assert instance.event_names == []


async def test_suspended_sentinel_causes_no_outage(make_instance, shared_group):
    shared_group.sentinels[0].suspend()
    try:
        instance = make_instance(shared_group.url)
        assert await get_repeated_statuses(instance.app, 4) == [200, 200, 200, 429]
        assert instance.event_names == []
    finally:
        shared_group.sentinels[0].resume()


async def test_user_supplied_sentinel_client_is_used(make_instance, shared_group):
    addresses = [("127.0.0.1", sentinel.port) for sentinel in shared_group.sentinels]
    async with (
        Sentinel(addresses, sentinel_kwargs={"password": "watch"}, password="data") as manager,
        manager.master_for("main", db=3) as client,
    ):
        instance = make_instance(RedisStore(client), timeout=10)
        assert await get_repeated_statuses(instance.app, 4) == [200, 200, 200, 429]
        assert await client.dbsize() == 1


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_message"),
    [
        ("=watch", "=secret", "wrong or missing password"),
        (":data@", ":secret@", "wrong or missing password"),
        ("/main", "/mian", "No master found for 'mian'"),
    ],
)
async def test_invalid_url_is_logged_without_password(
    make_instance, shared_group, caplog, valid_text, invalid_text, expected_message
):
    instance = make_instance(shared_group.url.replace(valid_text, invalid_text), timeout=10)
    assert await get_repeated_statuses(instance.app, 4) == [200, 200, 200, 429]
    assert expected_message in caplog.text
    assert "secret" not in caplog.text
