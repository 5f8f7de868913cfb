import asyncio
from datetime import timedelta, tzinfo

import pytest

from ratelimit_asgi import Concurrency, FixedWindow, Quota, Rule, keys
from ratelimit_asgi.algorithms import is_restorable
from ratelimit_asgi.dashboard.recorder import get_recorder
from ratelimit_asgi.dashboard.snapshot import Snapshot
from tests.support.dashboard import DashboardClient, build_dashboard_app
from tests.support.markers import on_real_stores

KEY = "ip:192.0.2.1"


async def look_up_usage(client, /, **fields):
    """Return the rule name and the remaining capacity of each row of a lookup."""
    return [
        (row["rule"], "banned" if row["is_ban"] else f"{row['remaining']} of {row['capacity']}")
        for match in (await client.post("lookup", **fields))["clients"]
        for row in match["usages"]
    ]


@on_real_stores
async def test_lookup_charges_nothing_and_reset_affects_one_client(limiter):
    client = DashboardClient(
        build_dashboard_app(limiter, Rule("2/minute", name="site"), Rule("9/hour", name="slow"))
    )
    assert (
        await client.get_statuses(3) == await client.get_statuses(3, "192.0.2.2") == [200, 200, 429]
    )
    for _ in range(2):
        assert await look_up_usage(client, key=KEY) == [("site", "0 of 2"), ("slow", "7 of 9")]

    assert await client.post("reset", key=KEY) == {"cleared": ["site", "slow"]}
    assert await look_up_usage(client, key=KEY) == []
    assert await client.get_statuses(3) == [200, 200, 429]
    assert await client.get_statuses(1, "192.0.2.2") == [429]


async def test_reset_of_one_rule_keeps_other_rules(memory_limiter):
    rules = Rule("1/minute", name="site"), Rule(Quota("9/month"), name="plan")
    client = DashboardClient(build_dashboard_app(memory_limiter, *rules))
    await client.get_statuses()
    await client.post("reset", key=KEY, rule="site")
    assert await look_up_usage(client, key=KEY) == [("plan", "8 of 9")]


@pytest.mark.parametrize(
    ("action", "expected"),
    [("unban", [("login", "0 of 1")]), ("reset", [])],
    ids=["unban", "reset"],
)
@on_real_stores
async def test_unban_and_reset_remove_ban_but_only_reset_clears_counter(
    limiter, clock, action, expected
):
    client = DashboardClient(
        build_dashboard_app(limiter, Rule("1/minute", name="login", ban="1 day"))
    )
    assert await client.get_statuses(2) == [200, 429]
    assert set(await look_up_usage(client, key=KEY)) == {("login", "0 of 1"), ("login", "banned")}
    await client.post(action, key=KEY)
    assert await look_up_usage(client, key=KEY) == expected
    clock.advance(60)
    assert await client.get_statuses() == [200]


async def test_lookup_finds_ban_older_than_history(memory_limiter, clock):
    client = DashboardClient(
        build_dashboard_app(memory_limiter, Rule("1/minute", name="login", ban="1 day"))
    )
    await client.get_statuses(2)
    clock.advance(5 * 3600)
    assert await look_up_usage(client, key=KEY) == [("login", "banned")]


@pytest.mark.parametrize(
    ("client_input", "rule"),
    [
        ("192.0.2.1", "address"),
        (" 192.0.2.1\n", "address"),
        ("ip:192.0.2.1", "address"),
        ("s3cret", "header"),
        ("X-API-Key: s3cret", "header"),
        ("Üser <b>", "function"),
        ("key:Üser <b>", "function"),
    ],
)
async def test_lookup_accepts_each_input_form(memory_limiter, client_input, rule):
    app = build_dashboard_app(
        memory_limiter,
        Rule("5/minute", name="address"),
        Rule("5/minute", name="header", key=keys.header("X-API-Key")),
        Rule("5/minute", name="function", key=lambda request: "Üser <b>"),
    )
    client = DashboardClient(app)
    await client.get_statuses(headers={"X-API-Key": "s3cret"})
    assert await look_up_usage(client, client=client_input) == [(rule, "4 of 5")]
    assert "s3cret" not in str(await client.post("lookup", client=client_input))


@on_real_stores
async def test_lookup_finds_limits_applied_only_by_another_worker(make_limiter):
    worker, viewer = make_limiter(), DashboardClient(build_dashboard_app(make_limiter()))
    worker_client = DashboardClient(build_dashboard_app(worker))
    free, paid = Quota("1/day", tz="Asia/Tokyo"), Quota("50/day", tz="Asia/Tokyo")
    for user, plan in ("user-a", free), ("user-a", free), ("user-b", paid):
        await worker.hit(plan, user, name="plan")
    await worker_client.get_statistics()

    assert await look_up_usage(viewer, client="user-a") == [("plan", "0 of 1")]
    # user-b was never refused, so the lookup lists every plan's limit.
    assert ("plan", "49 of 50") in await look_up_usage(viewer, client="user-b")
    await viewer.post("reset", key="key:user-a")
    assert (await worker.peek(free, "user-a", name="plan")).remaining == 1


async def test_reset_keeps_slots_of_running_requests(memory_limiter):
    client = DashboardClient(build_dashboard_app(memory_limiter))
    async with memory_limiter.acquire(Concurrency(2), "user-a", name="jobs"):
        assert await client.post("reset", key="key:user-a") == {"cleared": []}
        assert await look_up_usage(client, client="user-a") == [("jobs", "1 of 2")]
    await asyncio.sleep(0)
    assert await look_up_usage(client, client="user-a") == []


class ScaledWindow(FixedWindow):
    """A user's algorithm with an option that its text omits."""

    kind = "scaled-window"

    def __init__(self, rate, factor=1):
        super().__init__(rate)
        self.amount = self.capacity = self.amount * factor
        self.factor = factor


class UnnamedZone(tzinfo):
    def utcoffset(self, moment):
        return timedelta(hours=2)

    def dst(self, moment):
        return timedelta(0)


async def test_lookup_restores_custom_algorithm_from_text(make_limiter):
    worker = make_limiter()
    worker_client = DashboardClient(build_dashboard_app(worker))
    await worker.hit(ScaledWindow("5/minute"), "user-a", name="custom")
    await worker_client.get_statistics()
    viewer = DashboardClient(build_dashboard_app(make_limiter()))
    assert await look_up_usage(viewer, client="user-a") == [("custom", "4 of 5")]


@pytest.mark.parametrize(
    "limit",
    [ScaledWindow("2/minute", factor=3), Quota("6/day", tz=UnnamedZone())],
    ids=["option", "tzinfo"],
)
async def test_lookup_finds_unrestorable_limit_that_this_process_applied(memory_limiter, limit):
    assert not is_restorable(limit)
    client = DashboardClient(build_dashboard_app(memory_limiter))
    await memory_limiter.hit(limit, "user-a", name="custom")
    assert await look_up_usage(client, client="user-a") == [("custom", "5 of 6")]
    assert await client.post("reset", key="key:user-a") == {"cleared": ["custom"]}


async def test_lookup_skips_limits_that_cannot_be_restored(memory_limiter):
    client = DashboardClient(build_dashboard_app(memory_limiter))
    await memory_limiter.hit("5/minute", "user-a", name="known")
    buffer = get_recorder(memory_limiter.engine).get_buffer()
    snapshot = Snapshot(limits={("a", "#0123456789abcdef"), ("b", "5/minute not-imported")})
    namespace = buffer.get_namespace(buffer.get_minute())
    await buffer.handle.store.post(namespace, "other-worker", snapshot.serialize(), 60)
    assert await look_up_usage(client, client="user-a") == [("known", "4 of 5")]
