"""Routing, slot migration and failover on Redis Cluster."""

import asyncio
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
from redis.asyncio import RedisCluster
from redis.crc import key_slot

from ratelimit_asgi import Limiter, RateLimitMiddleware, Rule, keys
from ratelimit_asgi.stores import RedisStore
from ratelimit_asgi.testing import check_store
from tests.support import topologies
from tests.support.asgi import get_repeated_statuses, minimal_app
from tests.support.load import LoadGenerator
from tests.support.polling import wait_until_async
from tests.support.servers import find_program
from tests.support.topologies import read_documented_acl

# For tests that depend on the server's scripting, redirects or ACL.
on_redis_and_valkey = pytest.mark.parametrize(
    "cluster", ["redis-server", "valkey-server"], indirect=True
)


@pytest.fixture(scope="module")
def get_shared_cluster():
    """A function that returns this module's cluster for a server binary, started at first use."""
    with ExitStack() as stack:
        yield cache(lambda binary: stack.enter_context(topologies.run_cluster(binary=binary)))


@pytest.fixture
def cluster(request, get_shared_cluster):
    return get_shared_cluster(getattr(request, "param", "redis-server"))


@pytest.fixture
def instance(make_instance, cluster, clock):
    app_instance = make_instance(cluster.url, timeout=10, clock=clock)
    yield app_instance
    assert app_instance.event_names == []


@contextmanager
def migrate_key_slot(cluster, key):
    """Migrate the hash slot of `key`, which must have a counter, to another node."""
    slot = key_slot(f"key:{key}".encode())
    [source] = [node for node in cluster.nodes if node.admin.keys(f"*{{key:{key}}}")]
    target = next(node for node in cluster.nodes if node is not source)
    with topologies.migrate_slot(slot, source, target) as move_keys:
        yield move_keys


@on_redis_and_valkey
async def test_cluster_store_conforms(cluster):
    await check_store(RedisStore.from_url(cluster.url))


async def test_check_across_shards_is_atomic(instance):
    rules = [Rule("5/minute", key=keys.everyone), Rule("3/minute")]
    app = RateLimitMiddleware(minimal_app, limiter=instance.limiter, rules=rules)
    assert await get_repeated_statuses(app, 4, "192.0.2.1") == [200, 200, 200, 429]
    assert await get_repeated_statuses(app, 4, "192.0.2.2") == [200, 200, 429, 429]


async def test_refusal_on_one_shard_refunds_charge_on_another(instance):
    rules = [Rule("1/minute", key=keys.everyone), Rule("3/minute", name="client")]
    app = RateLimitMiddleware(minimal_app, limiter=instance.limiter, rules=rules)
    assert await get_repeated_statuses(app, 3) == [200, 429, 429]
    decision = await instance.limiter.peek("3/minute", keys.ip.of("192.0.2.1"), "client")
    assert decision.remaining == 2


async def test_keys_are_distributed_across_shards_and_batched(instance, cluster):
    for node in cluster.nodes:
        node.admin.flushall()
    for _ in range(2):  # The first burst connects, and loads the script.
        for node in cluster.nodes:
            node.admin.config_resetstat()
        await asyncio.gather(*[instance.limiter.hit("5/minute", key=key) for key in range(900)])
    for node in cluster.nodes:
        assert node.admin.info()["total_reads_processed"] < 50
        assert 250 < node.admin.dbsize() < 350


@on_redis_and_valkey
async def test_counters_are_exact_at_each_slot_migration_stage(instance, cluster):
    results = []

    async def send_burst():
        hits = [instance.limiter.hit("90/minute; 99/hour", key="migrated") for _ in range(10)]
        for decision in await asyncio.gather(*hits):
            results.append((decision.remaining, decision.degraded))

    await send_burst()
    with migrate_key_slot(cluster, "migrated") as move_keys:
        await send_burst()
        move_keys(1)  # The check's two keys are now on different nodes.
        await send_burst()
        move_keys(1)
        await send_burst()
    await send_burst()
    assert sorted(results) == [(remaining, False) for remaining in range(40, 90)]


async def test_counters_are_exact_during_resharding_under_load(make_instance):
    with topologies.run_cluster() as cluster:
        instance, (source, target, _) = make_instance(cluster.url, timeout=10), cluster.nodes
        client_ids = [key for key in range(20_000) if key_slot(f"key:{key}".encode()) < 40]
        command = f"--cluster reshard 127.0.0.1:{source.port} --cluster-slots 40 --cluster-yes "
        command += f"--cluster-from {source.id} --cluster-to {target.id} --cluster-pipeline 1"
        resharding = asyncio.create_task(
            asyncio.to_thread(
                subprocess.run,
                [find_program("redis-cli"), *command.split()],
                check=True,
                stdout=subprocess.DEVNULL,
            )
        )
        round_count = 0
        while not resharding.done():
            round_count += 1
            hits = [instance.limiter.hit("99999/hour; 999999/day", key=key) for key in client_ids]
            results = {
                (decision.remaining, decision.degraded) for decision in await asyncio.gather(*hits)
            }
            assert results == {(99999 - round_count, False)}
        await resharding
        assert target.admin.dbsize() == 2 * len(client_ids)


@on_redis_and_valkey
async def test_new_and_expired_counters_work_in_migrating_slot(instance, cluster, clock):
    await instance.limiter.hit("2/minute", key="expired")
    with migrate_key_slot(cluster, "expired"):
        clock.advance(60)
        for limit in ["2/minute", "2/hour", "2/day; 3/week"]:
            hits = [instance.limiter.hit(limit, key="expired") for _ in range(3)]
            results = await asyncio.gather(*hits)
            assert [decision.degraded for decision in results] == [False] * 3
            assert sum(decision.allowed for decision in results) == 2


@on_redis_and_valkey
async def test_user_supplied_cluster_client_is_used(make_instance, cluster):
    client = RedisCluster("127.0.0.1", cluster.nodes[1].port, decode_responses=True)
    async with client:
        instance = make_instance(RedisStore(client), timeout=10)
        for index in range(6):
            statuses = await get_repeated_statuses(instance.app, 4, f"192.0.2.{index}")
            assert statuses == [200, 200, 200, 429]
    assert instance.event_names == []


@on_redis_and_valkey
async def test_documented_acl_is_sufficient(cluster):
    for node in cluster.nodes:
        node.admin.execute_command(*read_documented_acl(), "+cluster|slots", "+asking")
    limiter = Limiter(cluster.url.replace("//", "//limiter:change-me@"), timeout=10)
    await limiter.hit("5/minute", key="acl")
    with migrate_key_slot(cluster, "acl") as move_keys:
        move_keys(1)
        assert (await limiter.hit("5/minute", key="acl")).remaining == 3


@on_redis_and_valkey
async def test_standalone_url_to_cluster_logs_correct_scheme(make_instance, cluster, caplog):
    instance = make_instance(cluster.nodes[0].url, timeout=10)
    for key in range(20):
        await instance.limiter.hit("5/minute", key=key)
    assert "use a redis+cluster:// URL" in caplog.text


async def test_redirect_without_host_is_followed(make_instance, cluster):
    with ExitStack() as stack:
        for node in cluster.nodes:
            node.admin.config_set("cluster-preferred-endpoint-type", "unknown-endpoint")
            stack.callback(node.admin.config_set, "cluster-preferred-endpoint-type", "ip")
        instance = make_instance(cluster.url, timeout=10)
        await instance.limiter.hit("5/minute", key="a")
        with migrate_key_slot(cluster, "a"):
            pass
        assert (await instance.limiter.hit("5/minute", key="a")).remaining == 3
        assert instance.event_names == []


@pytest.mark.parametrize("fault", ["kill", "suspend"])
async def test_seed_node_failure_under_load_causes_single_outage(make_instance, fault):
    with topologies.run_cluster(with_replica=True) as cluster:
        seed_node, *other_primaries, replica = cluster.nodes
        instance = make_instance(cluster.url, "20/hour")

        def is_replica_promoted():
            live_nodes = *other_primaries, replica
            states = [topologies.run_cluster_command(node, "info") for node in live_nodes]
            is_cluster_up = all("state:ok" in state for state in states)
            return is_cluster_up and replica.admin.role()[0] == "master"

        async with LoadGenerator(instance) as load:
            getattr(seed_node, fault)()
            await wait_until_async(is_replica_promoted)
            await load.wait_for_recovery()
            key_count_at_recovery = replica.admin.dbsize()
        assert replica.admin.dbsize() > key_count_at_recovery
    load.assert_single_outage(max_admitted=60)


async def test_healthy_shard_does_not_end_outage_of_failed_shard(make_instance):
    with topologies.run_cluster() as cluster:
        instance = make_instance(cluster.url, timeout=10)
        rules = [Rule("9/minute"), Rule("9/minute", key=keys.everyone)]
        app = RateLimitMiddleware(minimal_app, limiter=instance.limiter, rules=rules)
        await get_repeated_statuses(app, 1)
        [global_key_node] = [node for node in cluster.nodes if node.admin.keys("*{everyone}")]
        assert global_key_node.admin.dbsize() == 1
        global_key_node.kill()
        assert await get_repeated_statuses(app, 1) == [200]
        await asyncio.sleep(1.2)  # Two probe intervals.
        assert instance.event_names == ["Outage"]
