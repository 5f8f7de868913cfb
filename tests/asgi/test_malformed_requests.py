"""Malformed input causes no 500, no unsafe header and no client-chosen rule name."""

import random
import re
from ipaddress import ip_address

import pytest
from fastapi import FastAPI, Request
from starlette.middleware.cors import CORSMiddleware

from ratelimit_asgi import Decided, Limiter, RateLimitMiddleware, Rule, keys
from tests.support.asgi import build_scope, minimal_app, send_request
from tests.support.integrations import define_rule
from tests.support.markers import on_all_stores, on_integrations

FRAGMENTS = [
    *"., :[]%/\\\"'{}*#?;\t\r\n\0\x7f\x85\xa0\xff²",
    *("::", "::ffff:", "1", "256", "0x7f", "-1", "10.0.0.1", "192.0.2.1", "2001:db8::1", "fe80::1"),
    *("%eth0", ":443", "unknown", "for=", "..", "%s", "%00", "a", "9" * 5000),
]
NON_LATIN_1_FRAGMENTS = ["\ud800", "\udcff", "\N{FULLWIDTH DIGIT ONE}", "\N{LINE SEPARATOR}", "🙂"]


def generate_strings(count, extra_fragments=()):
    generator, fragments = random.Random(1), [*FRAGMENTS, *extra_fragments]
    return ["".join(generator.choices(fragments, k=generator.randrange(7))) for _ in range(count)]


def assert_valid_response(response, *statuses):
    assert response.status in statuses
    assert all(re.fullmatch("[ -~]{1,500}", value) for value in response.headers.values())


@pytest.mark.parametrize("trusted_proxies", [(), ["10.0.0.0/8", "fe80::/10"], 1, 2], ids=str)
async def test_malformed_forwarded_address_or_peer_is_handled(make_limiter, trusted_proxies):
    limiter = make_limiter(trusted_proxies=trusted_proxies, allow="203.0.113.0/24")
    app = RateLimitMiddleware(minimal_app, "2/minute", limiter=limiter)
    for text in generate_strings(1500):
        lines = [("x-forwarded-for", line) for line in text.split("\n")]
        assert_valid_response(await send_request(app, headers=lines, peer="10.0.0.1"), 200, 429)
        # Raises `ValueError` if a malformed entry was selected as the client address.
        ip_address(limiter.address(Request(build_scope(headers=lines, peer="10.0.0.1"))))
    for text in generate_strings(500, NON_LATIN_1_FRAGMENTS):
        assert_valid_response(
            await send_request(app, peer=text, headers={"x-forwarded-for": "a"}), 200, 429
        )


async def test_malformed_path_host_or_method_creates_no_rule_names(integration, limiter):
    names = set()
    limiter.observe(
        lambda event: (
            isinstance(event, Decided)
            and names.update(step.policy.name for step in event.result.check.steps)
        )
    )
    mounted_app = integration.build_app_with_routes(
        limiter, {"/{rest:path}": [define_rule("900/minute")]}
    )
    app = FastAPI()
    app.mount("/a/{tenant}", mounted_app)
    app.mount("/b", mounted_app)
    rules = [Rule("900/minute", path="/a/{x:int}/*"), Rule("900/minute", path="/{x}-{y}/{z:path}")]
    app = RateLimitMiddleware(app, "900/minute", rules=rules, exempt="/{x:uuid}", limiter=limiter)
    for index, text in enumerate(
        generate_strings(600, ["\N{REPLACEMENT CHARACTER}", "🙂", "/", "/", "-"])
    ):
        path = ["/a/", "/a/1/", "/b/", ""][index % 4] + text
        host = text.encode("latin-1", "replace").decode("latin-1")
        response = await send_request(
            app, method=f"M{index}" if index % 7 == 0 else "GET", path=path, headers={"host": host}
        )
        assert response.status in (200, 307, 404, 405)
    assert 3 <= len(names) <= 5


@on_integrations("middleware")
@on_all_stores
async def test_arbitrary_keys_have_separate_counters(integration, limiter):
    distinct_keys = sorted(set(generate_strings(60, NON_LATIN_1_FRAGMENTS)))
    app = integration.build_app(
        limiter, "1/minute", key=lambda request: distinct_keys[int(request.query_params["index"])]
    )
    for status in 200, 429:
        for index in range(len(distinct_keys)):
            assert_valid_response(await send_request(app, f"/?index={index}"), status)


@pytest.mark.parametrize("cors_is_inside", [False, True])
async def test_malformed_api_key_or_origin_is_handled(cors_is_inside):
    inner_app = (
        CORSMiddleware(minimal_app, ["https://shop.test"]) if cors_is_inside else minimal_app
    )
    rule = Rule("1/minute", key=keys.header("X-API-Key"))
    app = RateLimitMiddleware(inner_app, rule, limiter=Limiter("memory://"))
    for text in generate_strings(500) * 2:
        assert_valid_response(
            await send_request(app, headers={"x-api-key": text, "origin": text}), 200, 429
        )


@on_integrations("middleware")
@pytest.mark.parametrize(
    "value",
    [
        *(
            "null",
            "1e999",
            "NaN",
            "-0.0",
            "9" * 4000,
            '"\\ud800"',
            "[]",
            '[1, [null, "a"]]',
            "true",
        ),
        '{"$ne": 1}',
        '[{"a": false}]',
        "[" * 2000 + "]" * 2000,
    ],
    ids=lambda value: value[:12],
)
async def test_any_json_value_is_valid_key(integration, limiter, value):
    async def get_account(request):
        return (await request.json())["account"]

    app = integration.build_app(limiter, "1/minute", key=get_account)
    for status in 200, 429:
        assert_valid_response(
            await send_request(app, "/", "POST", body=f'{{"account": {value}}}'.encode()), status
        )
