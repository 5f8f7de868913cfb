"""Connections to one server: TLS, ACL users, Unix sockets, Valkey and user-supplied clients."""

import asyncio
import gc
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trustme
from redis import CredentialProvider
from redis.asyncio import BlockingConnectionPool, Redis
from starlette.testclient import TestClient

from ratelimit_asgi import Limiter
from ratelimit_asgi.stores import RedisStore
from ratelimit_asgi.testing import check_store
from tests.support.asgi import get_repeated_statuses
from tests.support.polling import wait_until_async
from tests.support.proxy import TcpProxy
from tests.support.servers import RedisServer, find_free_port
from tests.support.topologies import read_documented_acl, start_redis

SERVER_BINARIES = ["redis-server", "valkey-server"]


async def is_counting_in_redis(instance):
    return (
        await get_repeated_statuses(instance.app, 4) == [200, 200, 200, 429]
        and instance.event_names == []
    )


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    """A server that requires a client certificate."""
    directory, authority, port = tmp_path_factory.mktemp("tls"), trustme.CA(), find_free_port()
    ca_path, certificate_path = directory / "ca.pem", directory / "certificate.pem"
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate_path)
    tls_flags = (
        "--tls-cert-file",
        certificate_path,
        "--tls-key-file",
        certificate_path,
        "--tls-ca-cert-file",
        ca_path,
    )
    with RedisServer("--tls-port", port, *tls_flags):
        url = f"rediss://127.0.0.1:{port}?ssl_certfile={certificate_path}&ssl_ca_certs={ca_path}"
        yield SimpleNamespace(
            url=url, port=port, ca_path=str(ca_path), certificate_path=str(certificate_path)
        )


async def test_mutual_tls_works_with_url_and_client(make_instance, tls_server):
    assert await is_counting_in_redis(make_instance(tls_server.url, timeout=10))
    client = Redis(
        host="127.0.0.1",
        port=tls_server.port,
        ssl=True,
        ssl_ca_certs=tls_server.ca_path,
        ssl_certfile=tls_server.certificate_path,
    )
    instance = make_instance(RedisStore(client), timeout=10)
    assert await get_repeated_statuses(instance.app, 1) == [429]


async def test_untrusted_certificate_is_rejected(make_instance, tls_server, caplog):
    assert not await is_counting_in_redis(
        make_instance(tls_server.url.partition("&")[0], timeout=10)
    )
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text


@pytest.mark.parametrize("use_tls", [False, True], ids=["tcp", "tls"])
def test_new_event_loop_per_request_leaks_no_connection(
    make_instance, redis_server, tls_server, use_tls
):
    instance = make_instance(
        tls_server.url if use_tls else redis_server.url, "2/minute", timeout=10
    )
    client = TestClient(instance.app)
    assert [client.get("/").status_code for _ in range(3)] == [200, 200, 429]
    assert instance.event_names == []
    gc.collect()  # An unclosed connection would emit a ResourceWarning here.


async def test_unix_socket_url_with_password_connects(make_instance, tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "redis.sock"
    with RedisServer("--unixsocket", path, "--requirepass", "p@ss/word"):
        await wait_until_async(path.exists)
        assert await is_counting_in_redis(
            make_instance(f"unix://:p@ss%2Fword@{path}?db=2", timeout=10)
        )


async def test_valkey_store_conforms():
    with RedisServer(binary="valkey-server") as server:
        await check_store(RedisStore.from_url(f"valkey://127.0.0.1:{server.port}"))


@pytest.fixture(params=SERVER_BINARIES)
def acl_server(request):
    """A server with the ACL user from docs/deployment.md."""
    with ExitStack() as stack:
        server = start_redis(stack, binary=request.param)
        server.admin.execute_command(*read_documented_acl())
        server.url = f"redis://limiter:change-me@127.0.0.1:{server.port}/1"
        yield server


async def test_documented_acl_is_sufficient(acl_server):
    acl_server.admin.execute_command("acl", "setuser", "limiter", "~conformance:*")
    await check_store(RedisStore.from_url(acl_server.url))
    assert not (await Limiter(acl_server.url, timeout=10).hit("1/minute", key="a")).degraded


@pytest.mark.parametrize("acl_rule", ["-evalsha", "-time", "-hset", "resetkeys"])
async def test_missing_permission_is_logged_as_error(acl_server, caplog, acl_rule):
    acl_server.admin.execute_command("acl", "setuser", "limiter", acl_rule)
    assert (await Limiter(acl_server.url, timeout=10).hit("1/minute", key="a")).degraded
    [record] = [record for record in caplog.records if str(acl_server.port) in record.getMessage()]
    assert record.levelname == "ERROR"
    assert "lacks a permission" in record.getMessage()


class StaticCredentialProvider(CredentialProvider):
    async def get_credentials_async(self):
        return "default", "any"


CLIENT_FACTORIES = {
    "defaults": lambda port: Redis(port=port),
    "decoding": lambda port: Redis(port=port, decode_responses=True, db=1, client_name="app"),
    "resp2": lambda port: Redis(port=port, protocol=2, health_check_interval=1),
    "one connection": lambda port: Redis(port=port, single_connection_client=True),
    "credentials": lambda port: Redis(port=port, credential_provider=StaticCredentialProvider()),
    "pool": lambda port: Redis.from_pool(BlockingConnectionPool(port=port, max_connections=1)),
    "url": lambda port: Redis.from_url(f"redis://127.0.0.1:{port}?socket_timeout=0.000001"),
}


@pytest.mark.parametrize("client_kind", CLIENT_FACTORIES)
async def test_user_supplied_client_is_used(make_instance, redis_server, client_kind):
    store = RedisStore(CLIENT_FACTORIES[client_kind](redis_server.port))
    assert await is_counting_in_redis(make_instance(store, timeout=10))
    await store.post(client_kind, "a", "snapshot", 60)
    assert await store.read(client_kind) == ["snapshot"]


async def test_retrying_client_does_not_charge_twice(make_instance, redis_server):
    async with TcpProxy(redis_server.port) as proxy:
        client = Redis(host="127.0.0.1", port=proxy.port)
        instance = make_instance(RedisStore(client), timeout=10)
        await instance.limiter.hit("9/minute", key="a")
        proxy.replies_before_drop = 0
        await instance.limiter.hit("9/minute", key="a")
        await wait_until_async(lambda: instance.has_recovered)
        assert (await instance.limiter.peek("9/minute", key="a")).remaining == 7


async def test_garbage_collected_limiter_closes_connection(redis_process, redis_admin):
    limiter = Limiter(redis_process.url, timeout=10)
    await asyncio.gather(*[limiter.hit("5/minute", key=key) for key in range(500)])
    assert len(redis_admin.client_list()) == 2  # Including `redis_admin`.
    del limiter
    await wait_until_async(
        lambda: gc.collect() >= 0 and len(redis_admin.client_list()) == 1, timeout=5
    )
