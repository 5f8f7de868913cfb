import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from uuid import uuid4

import pytest
from redis import Redis

from ratelimit_asgi import Concurrency, Limiter, Quota, Rule, keys
from ratelimit_asgi.dashboard import Dashboard
from ratelimit_asgi.dashboard.heavy_hitters import HeavyHitters
from ratelimit_asgi.errors import StoreError
from ratelimit_asgi.metrics.labels import MAX_RULE_COUNT
from ratelimit_asgi.stores import MemoryStore
from ratelimit_asgi.stores.steps import FORMAT
from ratelimit_asgi.testing import isolated
from tests.support.dashboard import DashboardClient, build_dashboard_app, respond_ok
from tests.support.markers import on_all_stores
from tests.support.polling import wait_until_async
from tests.support.servers import RedisServer

VERSION_1_SNAPSHOT = (
    '[{"requests":7,"passes":7,"degraded":0},["site","admitted","none",""],[[7,0,1,2]],[],[[0,3]]]'
)


def get_totals(statistics):
    return statistics["admitted"], statistics["refused"]


def get_ranking(offenders):
    return [(offender["label"], offender["count"]) for offender in offenders]


async def test_refusals_are_counted_by_rule_and_cause(limiter):
    app = build_dashboard_app(
        limiter,
        Rule("2/minute", path="/rate", name="rate"),
        Rule(Quota("1/day"), path="/quota", name="quota"),
        Rule(Concurrency(0), path="/slots", name="slots"),
        Rule("1/minute", path="/ban", name="ban", ban="1 hour"),
    )
    client = DashboardClient(app)
    for path, request_count in ("/rate", 6), ("/quota", 4), ("/slots", 2), ("/ban", 2):
        await client.get_statuses(request_count, path=path)

    statistics = await client.get_statistics()
    assert get_totals(statistics) == (4, 10)
    assert statistics["causes"] == {"rate": 4, "quota": 3, "concurrency": 2, "ban": 1}
    assert [(rule["name"], *get_totals(rule), rule["causes"]) for rule in statistics["rules"]] == [
        ("rate", 2, 4, {"rate": 4}),
        ("quota", 1, 3, {"quota": 3}),
        ("slots", 0, 2, {"concurrency": 2}),
        ("ban", 1, 1, {"ban": 1}),
    ]
    assert get_ranking(statistics["offenders"]) == [("ip:192.0.2.1", 10)]


async def test_request_matching_several_limits_counts_once(memory_limiter):
    app = build_dashboard_app(memory_limiter, Rule("4/minute; 4/hour", name="site"))
    app.get("/a")(memory_limiter.limit("3/minute", name="route")(respond_ok))
    client = DashboardClient(app)
    assert await client.get_statuses(6, path="/a") == [200, 200, 200, 429, 429, 429]

    statistics = await client.get_statistics()
    assert get_totals(statistics) == (3, 3)
    assert [(rule["name"], *get_totals(rule)) for rule in statistics["rules"]] == [
        ("site", 4, 2),
        ("route", 3, 1),
    ]


async def test_shadow_refusals_are_counted_separately(memory_limiter):
    rules = Rule("5/minute", name="now"), Rule("2/minute", name="next", shadow=True)
    client = DashboardClient(build_dashboard_app(memory_limiter, *rules))
    await client.get_statuses(6)
    await client.get_statuses(3, "192.0.2.2")

    statistics = await client.get_statistics()
    assert (*get_totals(statistics), statistics["shadow"]) == (8, 1, 4)
    assert get_ranking(statistics["offenders"]) == [("ip:192.0.2.1", 1)]
    assert get_ranking(statistics["shadow_offenders"]) == [("ip:192.0.2.1", 3), ("ip:192.0.2.2", 1)]


@on_all_stores
async def test_minute_counts_expire_after_one_hour(limiter, clock):
    client = DashboardClient(build_dashboard_app(limiter, Rule("2/minute")))
    await client.get_statuses(3)
    clock.advance(59 * 60)
    await client.get_statuses(1)

    statistics = await client.get_statistics()
    assert [get_totals(minute) for minute in statistics["minutes"]] == [
        (2, 1),
        *[(0, 0)] * 58,
        (1, 0),
    ]
    recent = await client.get_statistics(minutes=5)
    assert (get_totals(recent), recent["offenders"]) == ((1, 0), [])
    clock.advance(60)
    assert get_totals(await client.get_statistics()) == (1, 0)


async def test_workers_post_snapshots_in_background(make_limiter):
    first, second = (
        DashboardClient(build_dashboard_app(make_limiter(), Rule("3/minute"))) for _ in range(2)
    )
    await first.get_statuses(2)
    await second.get_statuses(3)

    async def has_both_snapshots():
        return (await first.get_statistics())["store"]["worker_count"] == 2

    await wait_until_async(has_both_snapshots)
    assert get_totals(await first.get_statistics()) == (3, 2)


@on_all_stores
async def test_snapshots_of_two_workers_are_summed(make_limiter):
    first, second = (
        DashboardClient(build_dashboard_app(make_limiter(), Rule("3/minute"))) for _ in range(2)
    )
    await first.get_statuses(2)
    await second.get_statuses(3)
    await second.get_statistics()
    statistics = await first.get_statistics()
    assert (get_totals(statistics), statistics["store"]["worker_count"]) == ((3, 2), 2)


@on_all_stores
async def test_workers_with_different_snapshot_layouts_ignore_each_other(store, clock):
    prefix = uuid4().hex
    version_1_namespace = f"{prefix}:{FORMAT}:#dashboard:{int(clock()) // 60}"
    await store.post(version_1_namespace, "old-worker", VERSION_1_SNAPSHOT, 60)
    limiter = Limiter(store, prefix=prefix, clock=clock, timeout=10)
    client = DashboardClient(build_dashboard_app(limiter, Rule("1/minute", name="site")))
    await client.get_statuses(2)

    statistics = await client.get_statistics()
    assert (get_totals(statistics), statistics["store"]["error"]) == ((1, 1), None)
    assert await client.post("reset", key="ip:192.0.2.1") == {"cleared": ["site"]}
    assert await store.read(version_1_namespace) == [VERSION_1_SNAPSHOT]


@on_all_stores
async def test_prefixes_have_separate_statistics(store, clock):
    first, second = (
        DashboardClient(
            build_dashboard_app(
                Limiter(store, prefix=prefix, clock=clock, timeout=10), Rule("3/minute")
            )
        )
        for prefix in ("shop", "blog")
    )
    await first.get_statuses(2)
    assert get_totals(await first.get_statistics()) == (2, 0)
    assert get_totals(await second.get_statistics()) == (0, 0)


async def test_second_dashboard_does_not_double_count(memory_limiter):
    Dashboard(memory_limiter, authorize=lambda request: False)
    client = DashboardClient(build_dashboard_app(memory_limiter, Rule("1/minute")))
    await client.get_statuses(2)
    assert get_totals(await client.get_statistics()) == (1, 1)


async def test_isolated_starts_with_empty_statistics(memory_limiter):
    client = DashboardClient(build_dashboard_app(memory_limiter, Rule("5/minute")))
    await client.get_statuses(1)
    with isolated():
        await client.get_statuses(2)
        assert get_totals(await client.get_statistics()) == (2, 0)


async def test_concurrent_hits_and_flushes_lose_no_count():
    limiter = Limiter("memory://")
    client = DashboardClient(build_dashboard_app(limiter))

    async def send_hits():
        for _ in range(5000):
            await limiter.hit("12000/hour", "user-a")

    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(asyncio.run, send_hits()) for _ in range(4)]
        while not all(future.done() for future in futures):
            await client.get_statistics()
    assert get_totals(await client.get_statistics()) == (12_000, 8000)


async def test_frequent_offenders_rank_first_despite_evictions(clock):
    limiter = Limiter("memory://", clock=clock)
    client = DashboardClient(build_dashboard_app(limiter))
    user_ids = [*range(30_000), *["a"] * 300, *["b"] * 200, *["c"] * 100]
    random.Random(1).shuffle(user_ids)
    for user_id in user_ids:
        await limiter.hit("0/minute", user_id)

    statistics = await client.get_statistics()
    assert statistics["refused"] == 30_600
    assert get_ranking(statistics["offenders"][:3]) == [
        ("key:a", 300),
        ("key:b", 200),
        ("key:c", 100),
    ]


@pytest.mark.parametrize("order", [sorted, partial(sorted, reverse=True), list])
def test_heavy_hitters_bound_memory_and_never_overcount(order):
    generator = random.Random(2)
    stream = order([int(generator.paretovariate(0.3)) for _ in range(20_000)])
    hitters, max_size = HeavyHitters(size=50), 0
    for item in stream:
        hitters.add_item(item)
        max_size = max(max_size, len(hitters))

    assert max_size == 100
    counts, max_error = dict(hitters.get_most_common(max_size)), len(stream) / 50
    for item, count in Counter(stream).items():
        assert count - max_error <= counts.get(item, 0) <= count


async def test_excess_rule_names_are_counted_as_other(memory_limiter):
    client = DashboardClient(build_dashboard_app(memory_limiter))
    for customer in range(MAX_RULE_COUNT + 50):
        await memory_limiter.hit("1/minute", "user-a", name=f"customer-{customer}")
    rules = (await client.get_statistics())["rules"]
    assert len(rules) == MAX_RULE_COUNT + 1
    assert (rules[0]["name"], rules[0]["admitted"]) == ("(other)", 50)


async def test_stored_snapshot_is_small_expires_and_omits_secrets(redis_server, clock):
    limiter = Limiter(redis_server.url, prefix="snapshots", clock=clock, timeout=10)
    client = DashboardClient(
        build_dashboard_app(limiter, Rule("0/minute", key=keys.header("X-API-Key")))
    )
    for index in range(500):
        await client.get_statuses(headers={"X-API-Key": f"secret-{index}"})
    statistics = await client.get_statistics()

    with Redis(port=redis_server.port) as redis:
        [namespace] = redis.keys("snapshots:*dashboard*")
        [snapshot] = redis.hvals(namespace)
        assert 3600 < redis.ttl(namespace) <= 3660
    assert len(snapshot) < 6000
    assert "secret" not in f"{snapshot} {statistics}"
    assert statistics["offenders"][0]["label"].startswith("x-api-key:#")


@pytest.mark.server
async def test_outage_is_reported_and_snapshots_are_posted_on_recovery(clock):
    with RedisServer("--requirepass", "hunter2") as redis:
        url = redis.url.replace("//", "//:hunter2@")
        limiter = Limiter(url, clock=clock, timeout=10)
        client = DashboardClient(build_dashboard_app(limiter, Rule("2/minute")))
        redis.kill()
        assert await client.get_statuses(3) == [200, 200, 429]

        statistics = await client.get_statistics()
        assert get_totals(statistics) == (2, 1)
        assert (statistics["store"]["in_outage"], statistics["store"]["degraded_count"]) == (
            True,
            3,
        )
        lookup = await client.request("POST", "/ops/api/lookup", json={"client": "192.0.2.1"})
        assert lookup.status_code == 503
        assert "hunter2" not in f"{statistics} {lookup.text}"

        redis.start()
        with Redis(port=redis.port, password="hunter2") as admin:
            await wait_until_async(lambda: admin.keys("*dashboard*"))
        statistics = await DashboardClient(
            build_dashboard_app(Limiter(url, clock=clock, timeout=10))
        ).get_statistics()
        assert (get_totals(statistics), statistics["store"]["error"]) == ((2, 1), None)


async def test_failed_post_is_reported_as_store_error(clock):
    class FailingPostStore(MemoryStore):
        async def post(self, namespace, worker_id, snapshot, ttl):
            raise StoreError("disk full")

    client = DashboardClient(
        build_dashboard_app(Limiter(FailingPostStore(), clock=clock), Rule("1/minute"))
    )
    await client.get_statuses(2)
    statistics = await client.get_statistics()
    assert (get_totals(statistics), statistics["store"]["error"]) == ((1, 1), "disk full")
