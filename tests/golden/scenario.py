"""The requests and direct calls that write the fixtures in `data/`, and that the tests replay.

To record the fixtures, run this from the repository root. RELEASE is a checkout of the released
commit (`git worktree add RELEASE 12ba1a4`), never the working tree:

    PYTHONPATH=RELEASE:tests python -P -m golden.scenario
"""

import asyncio
import io
import json
import lzma
import sys
from contextlib import asynccontextmanager, redirect_stdout
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch
from uuid import UUID

from starlette.testclient import TestClient

import ratelimit_asgi
from ratelimit_asgi import Concurrency, Decided, Limiter, RateLimitExceeded, keys
from ratelimit_asgi.cli import main
from ratelimit_asgi.testing import ManualClock
from tests.support.servers import RedisServer

from .apps import CONCURRENCY_LIMITS, LIMITS, REQUESTS
from .storage import LMDB_FILE_NAME, dump_redis

DATA_DIRECTORY = Path(__file__).parent / "data"
LMDB_FIXTURE = DATA_DIRECTORY / f"{LMDB_FILE_NAME}.xz"

# Two seconds before a minute boundary, so that a sliding window stores two non-zero counters.
WRITE_TIME = 1_800_057_658
READ_TIME = WRITE_TIME + 10

CLIENT_KEYS = {
    "text": "a.b-c_d@e/f",
    "empty": "",
    "escaped": "a b:{c}",
    "non-ascii": "café\ud800",
    "longest-plain": "x" * 96,
    "long": "x" * 200,
    "integer": 42,
    "integral-float": 7.0,
    "float": 1.5,
    "boolean": True,
    "uuid": UUID(int=1),
    "address-object": ip_address("192.0.2.1"),
    "tuple": ("a", 1),
    "nested-tuple": (keys.ip.of("192.0.2.1"), None, ["b", 2]),
    "long-tuple": tuple(range(100)),
    "dict": {"a": 1},
    "ipv4": keys.ip.of("192.0.2.1"),
    "ipv4-mapped": keys.ip.of("::ffff:192.0.2.2"),
    "ipv6": keys.ip.of("2001:db8::1"),
    "user": keys.user.of("user a"),
    "header": keys.header("X-API-Key").of("secret"),
    "everyone": keys.everyone,
}
RULE_NAMES = ["login", "a b:{c}/é", "n" * 150]
QUEUED_LIMIT = Concurrency(1, queue=1, lease="30 seconds")


def get_app_name(factory):
    return factory.__name__.removeprefix("build_")


def format_parts(decision):
    """Return one line for each limit that `decision` covers."""
    return [
        f"{part.name} | {part.key} | {part.remaining} of {part.limit}"
        f" | reset {part.reset_after:.6f}"
        + (" | shadow" if part.shadow else "")
        + (f" | {part.type}, retry {part.retry_after}" if part.type else "")
        for part in decision.parts
    ]


def send_requests(factory, create_limiter):
    """Send an app's requests, and return each request and status with its sorted decisions."""
    limiter = create_limiter(prefix=get_app_name(factory))
    events, results = [], []
    limiter.observe(events.append)
    headers = {"X-API-Key": "secret"}
    with TestClient(factory(limiter), headers=headers, client=("192.0.2.1", 1)) as client:
        for request in REQUESTS[factory]:
            method, url = request.split()
            if method == "WEBSOCKET":
                with client.websocket_connect(url):
                    status = 101
            else:
                status = client.request(method, url).status_code
            decisions = [event.decision for event in events if isinstance(event, Decided)]
            lines = [line for decision in decisions for line in format_parts(decision)]
            results.append({f"{request} {status}": sorted(lines)})
            events.clear()
    return results


def send_all_requests(create_limiter):
    return {get_app_name(factory): send_requests(factory, create_limiter) for factory in REQUESTS}


async def hit_keys_and_names(limiter):
    decisions = {
        f"key {label}": await limiter.hit("9/minute", key) for label, key in CLIENT_KEYS.items()
    }
    for name in RULE_NAMES:
        decisions[f"name {name}"] = await limiter.hit("9/minute; 50/hour", "a", name=name)
    # One record for each eviction rank: remaining capacity, exhausted, and refused.
    for hit_count in 1, 2, 3:
        for _ in range(hit_count):
            decisions[f"hits {hit_count}"] = await limiter.hit("2/minute", hit_count)
    return decisions


@asynccontextmanager
async def hold_slots(limiter):
    """Hold one slot of each `Concurrency`, with one waiter in the queue of `QUEUED_LIMIT`."""

    async def wait_for_slot():
        async with limiter.acquire(QUEUED_LIMIT, "a", name="jobs"):
            pass

    async with (
        limiter.acquire(CONCURRENCY_LIMITS["concurrency"], "a"),
        limiter.acquire(CONCURRENCY_LIMITS["concurrency-queue"], "a"),
        limiter.acquire(QUEUED_LIMIT, "a", name="jobs"),
    ):
        # The queue holds one waiter, so the refusal of one task proves that the other is queued.
        tasks = [asyncio.create_task(wait_for_slot()) for _ in range(2)]
        [refused], [waiter] = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.exception(), RateLimitExceeded)
        yield
    await waiter


def format_decisions(decisions):
    return {label: format_parts(decision) for label, decision in decisions.items()}


async def write_store(url, take_snapshot):
    """Fill the empty store at `url`. Return the decisions and the result of `take_snapshot()`."""
    clock = ManualClock(WRITE_TIME)
    create_limiter = partial(Limiter, url, clock=clock, timeout=10, on_outage="refuse")
    limiter = create_limiter()
    decisions = {}
    # A log keeps its first and last hit in the state, and the hits between them in entries.
    for cost in 1, 2, 1, 3:
        for label, limit in LIMITS.items():
            decisions[label] = await limiter.hit(limit, label, cost)
        clock.advance(1.25)
    decisions |= await hit_keys_and_names(limiter)
    results = {"direct_calls": format_decisions(decisions)} | send_all_requests(create_limiter)
    async with hold_slots(limiter):
        return results, take_snapshot()


async def read_store(url):
    """Return decisions that depend on every record and entry that `write_store` stored."""
    clock = ManualClock(READ_TIME)
    create_limiter = partial(Limiter, url, clock=clock, timeout=10, on_outage="refuse")
    limiter = create_limiter()
    results = send_all_requests(create_limiter)
    decisions = await hit_keys_and_names(limiter)
    for label, limit in CONCURRENCY_LIMITS.items():
        decisions[label] = await limiter.peek(limit, "a")
    # With a larger amount, the remaining capacity shows both the holder and the waiter.
    larger_limit = Concurrency(5, lease="30 seconds")
    decisions["waiter"] = await limiter.peek(larger_limit, "a", name="jobs")
    # The waiter's entry holds the time of its last poll, and expires one lease later.
    clock.advance(30)
    decisions["expired waiter"] = await limiter.peek(larger_limit, "a", name="jobs")
    for label, limit in LIMITS.items():
        decisions[label] = await limiter.peek(limit, label)
    # A log reads an entry when the previous hit expires: 60, 90 or 3600 seconds after that hit.
    for elapsed in 60.5, 61.75, 91.75, 3601.75:
        clock.advance(WRITE_TIME + elapsed - clock())
        for label, limit in LIMITS.items():
            decisions[f"{label} after {elapsed} s"] = await limiter.peek(limit, label)
    return {"direct_calls": format_decisions(decisions)} | results


def list_route_names(factory):
    """Return the `counted_as` of each rule of each route, from `ratelimit-asgi routes --json`."""
    with redirect_stdout(io.StringIO()) as output, patch.object(sys, "path", [*sys.path]):
        assert main(["routes", f"{factory.__module__}:{factory.__name__}", "--json"]) == 0
    return {
        f"{route['method']} {route['path']}": [
            " | ".join(rule["counted_as"]) for rule in route["rules"]
        ]
        for route in json.loads(output.getvalue())["routes"]
    }


def load_fixture(name):
    return json.loads((DATA_DIRECTORY / f"{name}.json").read_text())


def save_fixture(name, content):
    text = json.dumps(content, indent=1, sort_keys=True)
    (DATA_DIRECTORY / f"{name}.json").write_text(f"{text}\n")


async def record_fixtures():
    if Path(ratelimit_asgi.__file__).parents[1] == DATA_DIRECTORY.resolve().parents[2]:
        sys.exit("ratelimit_asgi was imported from the working tree; put a release on PYTHONPATH")
    with RedisServer() as server:
        write_results, dump = await write_store(server.url, partial(dump_redis, server.url))
    with TemporaryDirectory() as directory:
        path = Path(directory, LMDB_FILE_NAME)
        _, file_content = await write_store(f"shared://{directory}", path.read_bytes)
    with TemporaryDirectory() as directory:
        Path(directory, LMDB_FILE_NAME).write_bytes(file_content)
        save_fixture("read_decisions", await read_store(f"shared://{directory}"))
    save_fixture("write_decisions", write_results)
    save_fixture("redis", dump)
    save_fixture(
        "routes", {get_app_name(factory): list_route_names(factory) for factory in REQUESTS}
    )
    LMDB_FIXTURE.write_bytes(lzma.compress(file_content))


if __name__ == "__main__":
    asyncio.run(record_fixtures())
