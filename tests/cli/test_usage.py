"""The `inspect` and `reset` commands."""

import asyncio
import io
from uuid import uuid4

import httpx2
import pytest
from redis import Redis
from starlette.testclient import TestClient

from ratelimit_asgi import Concurrency, FixedWindow, LeakyBucket, TokenBucket
from tests.support.clock import START_TIME
from tests.support.polling import wait_until
from tests.support.servers import ROOT, RedisServer, run_uvicorn_process
from tests.support.topologies import run_cluster

APP_SOURCE = """
from starlette.authentication import SimpleUser
from ratelimit_asgi.testing import ManualClock

clock = ManualClock(int(start_time)) if (start_time := os.getenv("START_TIME")) else None
limiter = Limiter(os.getenv("STORE"), prefix=os.getenv("PREFIX"), clock=clock, timeout=10)
app = FastAPI()
app.add_middleware(RateLimitMiddleware, limiter=limiter, rules=[
    Rule("100/hour", path="/search", key=keys.everyone, name="searches"),
])

@app.middleware("http")
async def authenticate(request, call_next):
    if name := request.query_params.get("user"):
        request.scope["user"] = SimpleUser(name)
    return await call_next(request)

def add_route(path, limit, **options):
    app.get(path, dependencies=[limiter.depends(limit, **options)])(lambda: None)

def get_address_and_name(request):
    return keys.ip(request), request.query_params["name"]

add_route("/search", "2/hour")
add_route("/login", "1/hour", name="login", key=keys.ip, ban="1 day")
add_route("/api", "2/hour", name="api", key=keys.header("X-API-Key"))
add_route("/org", "2/hour", name="org", key=lambda request: request.query_params["name"])
add_route("/tuple", "2/hour", name="tuple", key=get_address_and_name)
add_route("/plan", lambda request: LIMITS_BY_PLAN[request.query_params["plan"]], name="plan")
add_route("/trial", "1/hour", name="trial", shadow=True)
add_route("/slow", Concurrency(2, lease="1 hour"), name="slow")

LIMITS_BY_PLAN = {
    "free": "2/hour",
    "pro": [Quota("50/month", tz="Asia/Tokyo"), TokenBucket("1/minute", burst=9)],
    "custom": "2/47 minutes",
}
"""
ADDRESS = "192.0.2.1"
API_KEY_OPTIONS = {"headers": {"X-API-Key": "sk-live-7"}}

on_shared_and_redis = pytest.mark.parametrize("store_url", ["shared", "redis"], indirect=True)


class Deployment:
    """The app in `project`, on the store at `store_url`."""

    def __init__(self, project, monkeypatch, store_url):
        monkeypatch.setenv("STORE", store_url)
        monkeypatch.setenv("PREFIX", uuid4().hex)
        project.write_module(APP_SOURCE)
        self.module = project.import_app_module()
        self._project = project

    def get_statuses(self, path, request_count=1, address=ADDRESS, **options):
        with TestClient(self.module.app, client=(address, 1234)) as client:
            return [client.get(path, **options).status_code for _ in range(request_count)]

    def inspect_client(self, *arguments, target="shop:app"):
        return self._project.run_command("inspect", target, *arguments)

    def reset_client(self, *arguments, target="shop:app"):
        result = self._project.run_command("reset", target, *arguments)
        if self.module.clock:
            self.module.clock.advance(1)  # Expires the app's cache of refusals from Redis.
        return result


@pytest.fixture
def store_url(request, tmp_path):
    if getattr(request, "param", "shared") == "redis":
        return request.getfixturevalue("redis_server").url
    return f"shared://{tmp_path}/counters"


@pytest.fixture
def deployment(project, monkeypatch, store_url):
    """A deployment on a manual clock."""
    monkeypatch.setenv("START_TIME", str(START_TIME))
    return Deployment(project, monkeypatch, store_url)


def get_rows(result, *fields):
    assert (result.exit_status, result.stderr) == (0, "")
    return [tuple(row[field] for field in fields) for row in result.json["counts"]]


@pytest.mark.server
@on_shared_and_redis
def test_reset_lifts_ban_in_separate_server_process(project, monkeypatch, store_url):
    deployment = Deployment(project, monkeypatch, store_url)
    env = {"PYTHONPATH": f"{project.directory}:{ROOT}"}
    with run_uvicorn_process("shop:app", env=env) as url, httpx2.Client(base_url=url) as client:
        assert [client.get("/login").status_code for _ in range(2)] == [200, 429]
        result = deployment.inspect_client("127.0.0.1", "--json")
        assert get_rows(result, "rule", "limit", "refusal") == [
            ("login", "1/hour", "rate_limit_exceeded"),
            ("login", "ban", "banned"),
        ]
        assert client.get("/login").status_code == 429
        monkeypatch.setattr("sys.stdin", io.StringIO("127.0.0.1\n"))
        assert deployment.reset_client("-").lines[1:3] == [
            "login 1/hour ip:127.0.0.1 1 0 cleared",
            "login ban ip:127.0.0.1 - - lifted",
        ]
        wait_until(lambda: client.get("/login").status_code == 200, timeout=10)


@on_shared_and_redis
def test_inspect_lists_counters_in_use_without_charging(deployment):
    for path in "/search", "/login", "/login", "/trial", "/trial", "/plan?plan=free":
        deployment.get_statuses(path)
    deployment.module.clock.advance(90)
    for _ in range(2):
        assert deployment.inspect_client(ADDRESS).lines == [
            "RULE LIMIT KEY USED REMAINING STATE",
            "GET /search 2/hour 2/hour ip:192.0.2.1 1 1 resets in 58m 30s",
            "login 1/hour ip:192.0.2.1 1 0 refused for 58m 30s",
            "login ban ip:192.0.2.1 - - banned for 23h 58m",
            "plan ?/hour rolling ip:192.0.2.1 1 - resets in 58m 30s",
            "trial 1/hour ip:192.0.2.1 1 0 would be refused for 58m 30s",
            "searches 100/hour everyone 1 99 resets in 58m 30s",
            "No counter was found for the key functions <lambda>(), get_address_and_name(). "
            "Specify the function's return value; for a tuple, its parts in order.",
        ]
    assert deployment.get_statuses("/search", 2) == [200, 429]


@on_shared_and_redis
def test_reset_keeps_other_clients_and_shared_counter(deployment):
    deployment.get_statuses("/search", 2)
    deployment.get_statuses("/search", 2, address="192.0.2.2")
    result = deployment.reset_client(ADDRESS, "--json")
    assert get_rows(result, "key", "cleared") == [("ip:192.0.2.1", True), ("everyone", False)]
    assert deployment.get_statuses("/search", 3) == [200, 200, 429]
    assert deployment.get_statuses("/search", address="192.0.2.2") == [429]
    assert deployment.reset_client("192.0.2.3").lines[1].endswith("kept: shared by all clients")
    result = deployment.reset_client("everyone", "--json")
    assert get_rows(result, "rule", "used", "cleared") == [("searches", 8, True)]


@pytest.mark.parametrize("rule", ["login", " LOGIN ", "/login", "get /login"])
def test_reset_of_one_rule_keeps_other_rules(deployment, rule):
    deployment.get_statuses("/login", 2)
    deployment.get_statuses("/search", 2)
    assert deployment.reset_client(ADDRESS, "--rule", rule).exit_status == 0
    assert deployment.get_statuses("/login") == [200]
    assert deployment.get_statuses("/search") == [429]


@pytest.mark.parametrize(
    ("path", "options", "client_inputs"),
    [
        ("/search", {}, [" 192.0.2.1 ", "192.0.2.1:5001", "::ffff:192.0.2.1", "IP: 192.0.2.1"]),
        (
            "/search",
            {"address": "2001:db8::1"},
            ["2001:DB8::2", "[2001:db8::1]:443", "2001:db8::/64", "ip:2001:db8::/64"],
        ),
        ("/search?user=user a+é", {}, ["user a é", "user:user a é", "user:user%20a%20%C3%A9"]),
        ("/api", API_KEY_OPTIONS, ["sk-live-7", "X-API-Key: sk-live-7", "x-api-key=sk-live-7"]),
        ("/api", {}, [ADDRESS]),
        ("/org?name=42", {}, ["42", "key:42"]),
        ("/org?name=user:42", {}, ["user:42", "key:user:42", "key:user%3A42"]),
        ("/org?name=192.0.2.9", {}, ["192.0.2.9"]),
        ("/tuple?name=user-a", {}, [(ADDRESS, "user-a"), "(ip:192.0.2.1,key:user-a)"]),
    ],
)
def test_reset_accepts_each_client_notation(deployment, path, options, client_inputs):
    for client_input in client_inputs:
        assert deployment.get_statuses(path, 3, **options) == [200, 200, 429]
        parts = client_input if isinstance(client_input, tuple) else [client_input]
        result = deployment.reset_client(*parts)
        assert result.stdout.count("cleared") == 1, client_input
        assert "sk-live" not in result.stdout


def test_reset_accepts_key_printed_by_inspect(deployment):
    deployment.get_statuses("/api", **API_KEY_OPTIONS)
    [(key,)] = get_rows(deployment.inspect_client("sk-live-7", "--json"), "key")
    assert get_rows(deployment.reset_client(key, "--json"), "key", "cleared") == [(key, True)]


def test_reset_of_ambiguous_client_clears_nothing(deployment):
    user_path = f"/search?user={ADDRESS}"
    deployment.get_statuses("/search", 2)
    deployment.get_statuses(user_path, 2)
    assert "ip:192.0.2.1 and user:192.0.2.1" in deployment.reset_client(ADDRESS).get_error()
    assert deployment.get_statuses("/search") == [429]
    deployment.reset_client(f"ip:{ADDRESS}")
    assert deployment.get_statuses("/search") == [200]
    assert deployment.get_statuses(user_path) == [429]


@on_shared_and_redis
def test_probes_find_counters_of_limit_function(deployment):
    deployment.get_statuses("/plan?plan=pro", 10)
    fields = "limit", "used", "remaining"
    assert get_rows(deployment.inspect_client(ADDRESS, "--json"), *fields) == [
        ("?/month quota", 9, None),
        ("?/minute token-bucket", None, None),
    ]
    result = deployment.inspect_client(ADDRESS, "--json", "--limit", "50/month; 1/minute")
    assert get_rows(result, *fields) == [
        ("50/month quota", 9, 41),
        ("1/minute token-bucket", 9, None),
    ]
    deployment.reset_client(ADDRESS)
    assert deployment.get_statuses("/plan?plan=pro", 10) == [200] * 9 + [429]


def test_limit_option_with_burst_supplies_bucket_capacity(deployment):
    deployment.get_statuses("/plan?plan=pro", 2)
    result = deployment.inspect_client(ADDRESS, "--json", "--limit", "1/minute burst 9")
    assert get_rows(result, "limit", "used", "remaining") == [
        ("?/month quota", 2, None),
        ("1/minute token-bucket burst 9", 2, 7),
    ]


def test_limit_option_with_burst_resets_only_that_algorithm(deployment):
    def is_allowed(limit):
        return asyncio.run(deployment.module.limiter.hit(limit, key="job")).allowed

    limits = [TokenBucket("1/hour", burst=2), LeakyBucket("1/hour", queue=0), "1/hour"]
    assert [is_allowed(limit) for limit in limits] == [True, True, True]
    result = deployment.reset_client("job", "--json", "--limit", "1/hour burst 2")
    assert get_rows(result, "limit", "used", "remaining", "cleared") == [
        ("1/hour token-bucket burst 2", 1, 1, True)
    ]
    assert [is_allowed(limit) for limit in limits] == [True, False, False]
    assert [is_allowed(limits[0]) for _ in range(2)] == [True, False]


def test_limit_option_finds_user_algorithm(deployment):
    class CustomWindow(FixedWindow):
        kind = "custom-window"

    asyncio.run(deployment.module.limiter.hit(CustomWindow("5/hour"), key="job", name="export"))
    result = deployment.reset_client("job", "--rule=export", "--limit=5/hour custom-window")
    assert result.lines[1] == "export 5/hour custom-window key:job 1 4 cleared"


def test_uncommon_period_requires_limit_option(deployment):
    deployment.get_statuses("/plan?plan=custom", 2)
    assert deployment.reset_client(ADDRESS).lines[1].endswith("add --limit.")
    assert deployment.get_statuses("/plan?plan=custom") == [429]
    deployment.reset_client(ADDRESS, "--limit", "2 per 47 min")
    assert deployment.get_statuses("/plan?plan=custom") == [200]


@pytest.mark.parametrize("target", ["shop:app", "shop:limiter"])
@pytest.mark.parametrize(("name", "option"), [("mail", "--rule=mail"), (None, "--limit=1/hour")])
def test_reset_finds_direct_call_by_name_or_limit(deployment, target, name, option):
    def is_allowed():
        limiter = deployment.module.limiter
        return asyncio.run(limiter.hit("1/hour", key="a@example.com", name=name)).allowed

    assert [is_allowed(), is_allowed()] == [True, False]
    result = deployment.reset_client("a@example.com", option, "--json", target=target)
    assert get_rows(result, "key", "used", "cleared") == [("key:a@example.com", 1, True)]
    assert is_allowed()


@on_shared_and_redis
def test_reset_keeps_concurrency_slots(deployment):
    with deployment.module.limiter.acquire(Concurrency(2, lease="1 hour"), key="job", name="slow"):
        result = deployment.reset_client("job", "--rule=slow")
        assert result.lines[1] == "slow 2 at once key:job 1 1 kept: slot in use"
        assert get_rows(deployment.inspect_client("job", "--json"), "used") == [(1,)]


def test_unknown_rule_error_suggests_closest_name(deployment):
    deployment.get_statuses("/login")
    error = deployment.reset_client(ADDRESS, "--rule", "lgoin").get_error()
    assert error.startswith("no rule or limited route is named 'lgoin'")
    assert "did you mean 'login'?" in error


def test_empty_result_does_not_print_client(deployment):
    deployment.get_statuses("/login")
    result = deployment.inspect_client("sk-live-7", "--rule=api")
    [line] = result.lines
    assert result.exit_status == 0
    assert line.startswith("This client has no counters and no bans in ")
    assert "sk-live" not in line


@pytest.mark.server
def test_reset_without_scan_permission_deletes_redis_key(project, monkeypatch):
    config = "user default on nopass ~* +@all -scan -keys\n"
    with RedisServer(config=config) as server, Redis(port=server.port) as redis:
        deployment = Deployment(project, monkeypatch, server.url)
        deployment.get_statuses("/plan?plan=free", address="testclient")
        assert redis.dbsize() == 1
        assert deployment.reset_client("testclient").exit_status == 0
        assert wait_until(lambda: redis.dbsize() == 0, timeout=2)


@pytest.mark.server
def test_reset_finds_counters_on_all_cluster_shards(project, monkeypatch):
    with run_cluster() as cluster:
        deployment = Deployment(project, monkeypatch, cluster.url)
        for path in "/search", "/login", "/login", "/plan?plan=free":
            deployment.get_statuses(path)
        result = deployment.reset_client(ADDRESS, "--json")
        assert get_rows(result, "cleared") == [(True,)] * 4 + [(False,)]
        result = deployment.inspect_client(ADDRESS, "--json")
        assert get_rows(result, "key", "used") == [("everyone", 1)]
