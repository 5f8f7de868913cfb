"""Store URLs. No test here opens a connection."""

import traceback
from random import Random

import pytest
import redis
from redis.asyncio import Redis

from ratelimit_asgi import ConfigError, Limiter
from ratelimit_asgi.stores import RedisStore
from ratelimit_asgi.stores.redis.urls import parse_topology
from ratelimit_asgi.stores.urls import open_store


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("memory://", "this process's memory"),
        ("shared:///srv/my%20app", "the shared store in /srv/my app"),
        ("redis://cache", "Redis at cache:6379"),
        (" REDIS://cache:7000/0\n", "Redis at cache:7000"),
        ("valkey://user:secret@my_cache:7000/3/", "Redis at my_cache:7000 (database 3)"),
        ("rediss://cache?ssl_cert_reqs=none&db=2", "Redis at cache:6379 (database 2)"),
        ("redis://[2001:db8::1]:7000", "Redis at 2001:db8::1:7000"),
        ("unix://:secret@/run/redis.sock?db=1", "Redis at /run/redis.sock (database 1)"),
        ("redis+cluster://a:7000, b", "the Redis Cluster at a:7000, b:6379"),
        ("redis+cluster://[::1]:7000,[::1]:7001/0", "the Redis Cluster at ::1:7000, ::1:7001"),
        ("redis+sentinel://a,b:26380/main/2", "the Redis Sentinel service 'main' (database 2)"),
    ],
)
def test_open_store_parses_location(url, expected):
    assert str(open_store(url)) == expected


@pytest.mark.parametrize(
    ("encoded", "password"),
    [("p@ss", "p@ss"), ("p%2Fss", "p/ss"), ("a:b,c+d=", "a:b,c+d="), ("[a]b", "[a]b")],
)
def test_parse_topology_decodes_password(encoded, password):
    settings = parse_topology(f"redis://user-a:{encoded}@cache").settings
    assert (settings["username"], settings["password"]) == ("user-a", password)


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("localhost:6379", "must start with redis://"),
        ("memcached://cache", "must start with redis://"),
        ("shared://counts", "directory path must be absolute"),
        ("unix://run/redis.sock", "socket path must be absolute"),
        ("redis://a,b", r"use redis\+cluster://"),
        ("redis://cache:0", r"host\[:port\]"),
        ("redis://cache:99999", r"host\[:port\]"),
        ("redis://cache/one", "database"),
        ("redis://cache?pasword=x", "options that redis-py supports"),
        ("redis+cluster://a/1", "only database 0"),
        ("redis+sentinel://a", "add the service name"),
    ],
)
def test_invalid_url_raises_with_fix(url, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        Limiter(url)


def test_from_url_rejects_non_redis_scheme():
    with pytest.raises(ConfigError, match="must start with redis://"):
        RedisStore.from_url("https://cache")


def test_wrong_client_type_raises_with_fix():
    with pytest.raises(ConfigError, match=r"a client from redis\.asyncio"):
        RedisStore(redis.Redis())
    with pytest.raises(ConfigError, match=r"RedisStore\(client\)"):
        Limiter(Redis())


def get_visible_output(url):
    """Return the store's name for logs, or its `ConfigError` as a traceback prints it."""
    try:
        return str(open_store(url))
    except ConfigError as error:
        return "".join(traceback.format_exception(error, limit=0))


URL_TEMPLATES = [
    *("redis://:{}@cache:6379/0", "rediss://user:{}@cache", "redis+cluster://user:{}@a:1,b:2"),
    *("redis+sentinel://:{}@a/main", "redis+sentinel://:{}@a", "unix://:{}@/run/redis.sock"),
    *("redis//:{}@cache", "redis:/user:{}@cache", ":{}@cache", "'redis://:{}@cache'"),
    *("http://user:{}@cache", "redis://cache:bad?password={}", "cache:6380,password={},ssl=True"),
]


@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_output_never_contains_part_of_password(template):
    random = Random(0)
    for _ in range(300):
        fragments = random.choices(["QZQ", "4711", *"/?#:,[]%&=+ \\é"], [9, 5, *[1] * 14], k=4)
        url = template.format("".join(fragments))
        output = get_visible_output(url).upper()
        assert "QZQ" not in output and "4711" not in output, url


def test_arbitrary_text_returns_store_or_raises_config_error():
    random = Random(0)
    schemes = ["redis", "rediss", "unix", "redis+cluster", "rediss+sentinel", "shared", "memory"]
    fragments = [*"/?#:,[]%&=@ \0\n\udc80é", "a", "1", "::1", "%00", "9" * 5000, "db=", "protocol="]
    fragments += [
        "retry_on_error=",
        "ssl_cert_reqs=",
        "host=",
        "port=",
        "connection_class=",
        "path=",
    ]
    outputs = {
        get_visible_output(
            f"{random.choice(schemes)}://{''.join(random.choices(fragments, k=size))}"
        )
        for size in range(8)
        for _ in range(600)
    }
    assert 100 < sum("ConfigError" in text for text in outputs) < len(outputs) - 20
