"""Client keys: addresses, proxies, users, headers, custom functions and the allow list."""

import logging
from contextlib import aclosing
from enum import IntEnum, StrEnum
from types import SimpleNamespace
from typing import Annotated
from uuid import UUID

import pytest
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from starlette.authentication import SimpleUser, UnauthenticatedUser
from starlette.responses import PlainTextResponse

from ratelimit_asgi import ConfigError, Decided, Limiter, RateLimitMiddleware, keys
from tests.support.asgi import (
    PEER,
    build_scope,
    get_statuses,
    get_statuses_by,
    minimal_app,
    send_request,
)
from tests.support.integrations import define_rule
from tests.support.markers import on_integrations

PROXY = "10.0.0.1"


def build_forwarded_headers(*lines):
    return [("X-Forwarded-For", line) for line in lines]


async def get_forwarded_statuses(app, *values, peer=PROXY):
    return await get_statuses_by(
        app, "headers", [build_forwarded_headers(value) for value in values], peer=peer
    )


@on_integrations("middleware")
@pytest.mark.parametrize("peer", [PEER, PROXY])
async def test_forwarded_address_from_untrusted_peer_is_ignored(integration, limiter, peer):
    app = integration.build_app(limiter, "2/minute")
    statuses = await get_forwarded_statuses(
        app, "198.51.100.1", "198.51.100.2", "198.51.100.3", peer=peer
    )
    assert statuses == [200, 200, 429]


async def test_client_is_rightmost_untrusted_forwarded_address(integration, make_limiter):
    app = integration.build_app(make_limiter(trusted_proxies=["10.0.0.0/8"]), "1/minute")
    statuses = await get_forwarded_statuses(
        app, "192.0.2.1", "192.0.2.2", "198.51.100.9, 192.0.2.1"
    )
    assert statuses == [200, 200, 429]
    lines = build_forwarded_headers("198.51.100.9", "192.0.2.1", "10.0.0.2")
    assert await get_statuses(app, "/", headers=lines, peer=PROXY) == [429]


@on_integrations("middleware")
async def test_forwarded_port_is_ignored(integration, make_limiter):
    app = integration.build_app(make_limiter(trusted_proxies=["10.0.0.0/8"]), "1/minute")
    forwarded_values = "192.0.2.1:5001", "192.0.2.1:5002", "[2001:db8::1]:443", "192.0.2.2:5001"
    assert await get_forwarded_statuses(app, *forwarded_values) == [200, 429, 200, 200]


@pytest.mark.parametrize(
    ("trusted_proxies", "peer", "lines", "expected"),
    [
        ("10.0.0.0/8", PROXY, ["198.51.100.9", "192.0.2.7", "10.0.0.2"], "192.0.2.7"),
        ("10.0.0.0/8", PEER, ["192.0.2.7"], PEER),
        ("10.0.0.0/8", PROXY, [], PROXY),
        ("10.0.0.0/8", PROXY, ["10.0.0.3, 10.0.0.2"], "10.0.0.3"),
        ("10.0.0.0/8", PROXY, [" 192.0.2.7 ,, "], "192.0.2.7"),
        ("10.0.0.0/8", PROXY, ["192.0.2.7, invalid"], PROXY),
        ("10.0.0.0/8", PROXY, ["invalid, " * 5000 + "192.0.2.7"], "192.0.2.7"),
        ("10.0.0.0/8", "::ffff:10.0.0.1", ["::FFFF:192.0.2.7"], "192.0.2.7"),
        ("10.0.0.0/8", None, ["192.0.2.7"], "192.0.2.7"),
        ("10.0.0.1/8, fd00::/8", "fd00::1", ["[2001:DB8::1]:1, 10.9.9.9"], "2001:db8::1"),
        (1, PEER, ["198.51.100.9, 192.0.2.7"], "192.0.2.7"),
        (2, PEER, ["198.51.100.9, 192.0.2.7", "203.0.113.1"], "192.0.2.7"),
        ("2", PEER, ["192.0.2.7, 203.0.113.1"], "192.0.2.7"),
        (2, PEER, ["192.0.2.7"], PEER),
        (0, PEER, ["192.0.2.7"], PEER),
    ],
    ids=lambda value: str(value)[:30],
)
def test_address_returns_client_behind_trusted_proxies(trusted_proxies, peer, lines, expected):
    request = Request(build_scope(headers=build_forwarded_headers(*lines), peer=peer))
    assert Limiter("memory://", trusted_proxies=trusted_proxies).address(request) == expected


@on_integrations("middleware")
@pytest.mark.parametrize(
    ("peers", "expected"),
    [
        (["2001:db8:0:1::1", "2001:db8:0:1::2", "2001:db8:0:2::1"], [200, 429, 200]),
        (["::ffff:192.0.2.1", "::ffff:192.0.2.2", "192.0.2.1"], [200, 200, 429]),
        ([None, None, "testclient", "testclient"], [200, 429, 200, 429]),
    ],
    ids=["ipv6 /64", "mapped", "no address"],
)
async def test_peer_address_is_normalized(integration, limiter, peers, expected):
    app = integration.build_app(limiter, "1/minute")
    assert await get_statuses_by(app, "peer", peers) == expected


@on_integrations("middleware")
async def test_untrusted_private_proxy_logs_one_warning(integration, limiter, caplog):
    app = integration.build_app(limiter, "9/minute")
    with caplog.at_level(logging.WARNING):
        await get_forwarded_statuses(app, "198.51.100.1", peer=PEER)
        # The server has already copied the forwarded address to the scope.
        await get_forwarded_statuses(app, PROXY)
        await send_request(app, peer=PROXY)
        assert caplog.messages == []
        await get_forwarded_statuses(app, "198.51.100.1", "198.51.100.2")
    [message] = caplog.messages
    assert all(part in message for part in (PROXY, "share one counter", "trusted_proxies="))


async def test_proxy_address_that_prefixes_client_address_logs_warning(limiter, caplog):
    await get_forwarded_statuses(
        RateLimitMiddleware(minimal_app, "9/minute", limiter=limiter), "10.0.0.15"
    )
    assert "share one counter" in caplog.text


async def test_async_key_function_is_awaited(integration, limiter):
    async def get_user(request):
        return request.query_params["user"]

    app = integration.build_app(limiter, "1/minute", key=get_user)
    assert await get_statuses(app, "/?user=a", "/?user=b", "/?user=a") == [200, 200, 429]


async def test_none_key_falls_back_to_address(limiter):
    def get_user_or_none(request):
        return {"valid": "user-a"}.get(request.headers["authorization"])

    app = FastAPI()
    limit = "2/minute"
    app.add_middleware(
        RateLimitMiddleware, limiter=limiter, limit=define_rule(limit, key=get_user_or_none)()
    )

    @app.get("/")
    def endpoint(request: Request):
        if get_user_or_none(request) is None:
            raise HTTPException(401)

    assert await get_statuses(app, *"///", headers={"authorization": "expired"}) == [401, 401, 429]
    assert await get_statuses(app, "/", headers={"authorization": "expired"}, peer=PROXY) == [401]
    assert await get_statuses(app, "/", headers={"authorization": "valid"}) == [200]


def raise_connection_error(request):
    raise ConnectionError


@pytest.mark.parametrize(
    ("key", "error"), [(raise_connection_error, ConnectionError), (lambda _: keys.ip, ConfigError)]
)
async def test_key_function_error_propagates(integration, make_limiter, key, error):
    app = integration.build_app(make_limiter(on_outage="allow"), "1/minute", key=key)
    with pytest.raises(error):
        await send_request(app)
    assert integration.served_paths == []


async def test_http_exception_from_key_function_is_sent(integration, limiter):
    def get_key(request):
        raise HTTPException(401, "Sign in.", {"www-authenticate": "Bearer"})

    response = await send_request(integration.build_app(limiter, "1/minute", key=get_key))
    actual = (response.status, response.headers["www-authenticate"], integration.served_paths)
    assert actual == (401, "Bearer", [])
    assert b"Sign in." in response.body


@on_integrations("middleware")
@pytest.mark.parametrize("key", [None, keys.user, keys.user_or_ip])
async def test_authenticated_user_is_keyed_by_identity_and_anonymous_by_address(
    integration, limiter, key
):
    app = integration.build_app(limiter, "1/minute", key=key)
    users = [SimpleUser("a"), SimpleUser("b"), UnauthenticatedUser(), None, SimpleUser(PEER)]
    assert await get_statuses_by(app, "user", users) == [200, 200, 200, 429, 200]
    assert await get_statuses(app, "/", user=SimpleUser("a"), peer=PROXY) == [429]


@on_integrations("middleware")
async def test_users_with_same_display_name_count_separately(integration, limiter):
    users = [
        SimpleNamespace(is_authenticated=True, id=user_id, display_name="a")
        for user_id in (0, 1, 0)
    ]
    app = integration.build_app(limiter, "1/minute")
    assert await get_statuses_by(app, "user", users) == [200, 200, 429]


@on_integrations("middleware")
async def test_ip_key_ignores_user(integration, limiter):
    app = integration.build_app(limiter, "1/minute", key=keys.ip)
    assert await get_statuses_by(app, "user", [SimpleUser("a"), SimpleUser("b")]) == [200, 429]


async def test_limiter_key_is_default_for_rules(integration, make_limiter):
    app = integration.build_app(make_limiter(key=keys.everyone), "1/minute")
    assert await get_statuses_by(app, "peer", [PEER, PROXY]) == [200, 429]


@on_integrations("middleware")
async def test_header_key_is_hashed_and_falls_back_to_address(integration, limiter):
    events = []
    limiter.observe(events.append)
    app = integration.build_app(limiter, "1/minute", key=keys.header("X-API-Key"))
    request_headers = [
        {"x-api-key": value} for value in ("secret-a", "secret-b", " secret-a ", "")
    ] + [{}]
    assert await get_statuses_by(app, "headers", request_headers) == [200, 200, 429, 200, 429]
    observed_keys = [event.result.keys for event in events if isinstance(event, Decided)]
    assert len(observed_keys) == 5
    assert "secret" not in str(observed_keys)


class Tier(StrEnum):
    GOLD = "gold"


class Level(IntEnum):
    TOP = 42


API_KEY = keys.header("X-API-Key")
EXAMPLE_UUID = UUID(int=7)


@pytest.mark.parametrize(
    ("key", "request_options", "direct_key"),
    [
        (keys.ip, {}, keys.ip.of(f" {PEER} ")),
        (keys.ip, {"peer": "2001:db8::1"}, keys.ip.of("2001:DB8::/64")),
        (keys.user, {"user": SimpleUser("42")}, keys.user.of(42)),
        (API_KEY, {"headers": {"x-api-key": "é"}}, keys.header("x-api-key").of("é")),
        (API_KEY, {"headers": {"x-api-key": str(EXAMPLE_UUID)}}, API_KEY.of(EXAMPLE_UUID)),
        (keys.everyone, {}, keys.everyone),
        (lambda _: None, {}, keys.ip.of(PEER)),
        (lambda _: 42, {}, "42"),
        (lambda _: 42.0, {}, Level.TOP),
        (lambda _: Tier.GOLD, {}, "gold"),
        (lambda _: EXAMPLE_UUID, {}, str(EXAMPLE_UUID)),
        (lambda request: (keys.ip(request), 1), {}, (keys.ip.of(PEER), "1")),
    ],
)
async def test_direct_call_key_equals_request_key(limiter, key, request_options, direct_key):
    app = RateLimitMiddleware(
        minimal_app, define_rule("5/minute", key=key, name="n")(), limiter=limiter
    )
    await send_request(app, **request_options)
    assert (await limiter.peek("5/minute", key=direct_key, name="n")).remaining == 4


async def test_keys_of_different_types_do_not_collide(limiter):
    key_functions = [keys.ip, keys.user, API_KEY, *map(keys.header, ["ip", "user", "key"])]
    distinct_keys = [function.of(PEER) for function in key_functions] + [keys.everyone.of()]
    distinct_keys += [str.__str__(key) for key in distinct_keys]
    distinct_keys += [PEER, "", (), ("",), ("a", "b"), ("a,b",), (("a",), "b"), "(key:a,key:b)"]
    distinct_keys += ["x" * 5000 + suffix for suffix in "ab"] + [
        ("x",) * 200 + (suffix,) for suffix in "ab"
    ]
    assert all([(await limiter.hit("1/minute", key=key)).allowed for key in distinct_keys])


async def test_builtin_key_called_from_function_uses_trusted_proxies(integration, make_limiter):
    limiter = make_limiter(trusted_proxies=1)
    app = integration.build_app(
        limiter, "1/minute", key=lambda request: f"{keys.ip(request)} login"
    )
    actual = await get_forwarded_statuses(app, "192.0.2.1", "192.0.2.2", "192.0.2.1")
    assert actual == [200, 200, 429]


@on_integrations("decorator", "dependency")
async def test_limit_key_and_cost_accept_depends(integration, limiter):
    def get_user(x_user: Annotated[str | None, Header()] = None):
        return x_user

    def get_cost(units: int = 1):
        return units

    app = integration.build_app(
        limiter, Depends(lambda: "3/minute"), key=Depends(get_user), cost=Depends(get_cost)
    )
    statuses = await get_statuses(app, "/?units=2", "/?units=2", "/", headers={"x-user": "a"})
    assert statuses == [200, 429, 200]
    assert await get_statuses(app, "/?units=3", "/", "/?units=x") == [200, 429, 422]


async def test_allow_list_bypasses_rules(integration, make_limiter):
    async def is_staff(request):
        return "staff" in request.query_params

    limiter = make_limiter(
        allow=["198.51.100.0/24", "2001:db8::1", is_staff], trusted_proxies=PROXY
    )
    app = integration.build_app(limiter, "0/minute")
    peers = ["198.51.100.9", "::ffff:198.51.100.9", "2001:db8::1", "2001:db8::2", PEER, None]
    assert await get_statuses_by(app, "peer", peers) == [200, 200, 200, 429, 429, 429]
    assert await get_forwarded_statuses(app, "198.51.100.9", f"198.51.100.9, {PEER}") == [200, 429]
    assert await get_forwarded_statuses(app, "198.51.100.9", peer=PEER) == [429]
    assert "ratelimit" not in (await send_request(app, "/?staff")).headers
    assert len(integration.served_paths) == 5


async def echo_body(request):
    return PlainTextResponse(await request.body())


@pytest.mark.parametrize("nested", [False, True])
async def test_endpoint_receives_body_read_by_rule_functions(integration, limiter, nested):
    async def get_account(request):
        return (await request.json())["account"]

    async def get_body_size(request):
        return len(await request.body())

    app = integration.build_app_with_routes(
        limiter,
        {"POST /": [define_rule("40/minute", key=get_account, cost=get_body_size)]},
        echo_body,
    )
    if nested:
        app.add_middleware(
            RateLimitMiddleware, limiter=limiter, limit=define_rule("9/hour", key=get_account)()
        )
    for name, status in (b"a", 200), (b"a", 200), (b"b", 200), (b"a", 429):
        chunks = [b'{"account"', b"", b': "%s"}' % name]
        response = await send_request(app, "/", "POST", body=chunks)
        assert (response.status, response.body == b"".join(chunks)) == (status, status == 200)


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/x-www-form-urlencoded", b"user=a"),
        (
            "multipart/form-data; boundary=B",
            b'--B\r\nContent-Disposition: form-data; name="user"\r\n\r\na\r\n'
            b'--B\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\nx\r\n--B--\r\n',
        ),
    ],
    ids=["urlencoded", "multipart"],
)
async def test_key_function_can_read_form(integration, limiter, content_type, body):
    async def get_user(request):
        return (await request.form())["user"]

    async def respond(request):
        async with request.form() as form:
            return PlainTextResponse(form["user"])

    app = integration.build_app_with_routes(
        limiter, {"POST /": [define_rule("1/minute", key=get_user)]}, respond
    )
    request_options = {"headers": {"content-type": content_type}, "body": body}
    assert (await send_request(app, "/", "POST", **request_options)).body == b"a"
    assert await get_statuses(app, "POST /", peer=PROXY, **request_options) == [429]


async def test_uploaded_file_as_key_is_counted(integration, limiter):
    async def get_user(request):
        return (await request.form())["user"]

    async def respond(request):
        await request.close()
        return PlainTextResponse("")

    app = integration.build_app_with_routes(
        limiter, {"POST /": [define_rule("1/minute", key=get_user)]}, respond
    )
    body = b'--x\r\nContent-Disposition: form-data; name="user"; filename="a"\r\n\r\n\r\n--x--\r\n'
    request_options = {"headers": {"content-type": "multipart/form-data; boundary=x"}, "body": body}
    actual = [(await send_request(app, "/", "POST", **request_options)).status for _ in range(2)]
    assert actual == [200, 429]


@on_integrations("middleware")
async def test_partially_read_body_is_replayed_completely(integration, limiter):
    async def read_first_chunk(request):
        async with aclosing(request.stream()) as chunks:
            return (await anext(chunks)).decode()

    app = integration.build_app_with_routes(
        limiter, {"POST /": [define_rule("1/minute", key=read_first_chunk)]}, echo_body
    )
    assert (await send_request(app, "/", "POST", body=[b"a", b"b", b"c"])).body == b"abc"


@on_integrations("middleware")
async def test_oversized_body_read_by_middleware_returns_413(integration, limiter):
    async def get_body_size(request):
        return len(await request.body())

    app = integration.build_app(limiter, "1/minute", key=get_body_size)
    assert await get_statuses(app, "POST /", body=[bytes(2**20)] * 17) == [413]
