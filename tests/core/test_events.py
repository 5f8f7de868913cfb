"""The events that `Limiter.observe` delivers."""

import logging

import pytest
from fastapi import FastAPI

from ratelimit_asgi import (
    Concurrency,
    ConfigError,
    Decided,
    Limiter,
    Outage,
    RateLimitMiddleware,
    Recovery,
    Rule,
)
from tests.support.asgi import get_repeated_statuses, get_statuses, minimal_app
from tests.support.markers import on_stores
from tests.support.polling import wait_until_async

# Observers are notified on one code path for a synchronous store, and another for Redis.
pytestmark = on_stores("memory", "redis")


def record_events(limiter):
    """Return a list to which each later event of `limiter` is appended."""
    events = []
    limiter.observe(events.append)
    return events


async def test_each_check_emits_one_event(limiter):
    events, app = record_events(limiter), FastAPI()
    rules = [Rule("9/minute", name="middleware")]
    app.add_middleware(RateLimitMiddleware, limiter=limiter, rules=rules)
    app.get("/a", dependencies=[limiter.depends("9/minute", name="dependency")])(lambda: "ok")

    @app.get("/b")
    @limiter.limit(Concurrency(1), name="decorator")
    async def endpoint():
        return "ok"

    await get_statuses(app, "/a", "/b")
    await limiter.hit("1/minute", "user-a", name="hit")
    async with limiter.acquire("1/minute", name="acquire"):
        pass

    assert [(event.decision.name, event.repeat) for event in events] == [
        ("middleware", False),
        ("dependency", True),
        ("middleware", False),
        ("decorator", True),
        ("hit", False),
        ("acquire", False),
    ]


async def test_repeated_refusals_each_emit_event(limiter):
    events = record_events(limiter)
    for _ in range(4):
        await limiter.hit("1/minute", "user-a")
    assert [event.decision.allowed for event in events] == [True, False, False, False]
    assert {event.decision.key for event in events} == {"key:user-a"}


async def test_shadow_rule_emits_events(memory_limiter):
    events, rules = record_events(memory_limiter), [Rule("1/minute", shadow=True)]
    app = RateLimitMiddleware(minimal_app, limiter=memory_limiter, rules=rules)
    assert await get_repeated_statuses(app, 2) == [200, 200]
    parts = [part for event in events for part in event.decision.parts]
    assert [(part.shadow, part.allowed) for part in parts] == [(True, True), (True, False)]


async def test_peek_and_reset_emit_no_event(memory_limiter):
    events = record_events(memory_limiter)
    await memory_limiter.peek("1/minute", "user-a")
    await memory_limiter.reset("1/minute", "user-a")
    assert events == []


async def test_observer_exception_is_logged_once_and_not_propagated(limiter, caplog):
    limiter.observe(lambda event: 1 / 0)
    events = record_events(limiter)
    app = RateLimitMiddleware(minimal_app, limiter=limiter, limit="2/minute")
    assert await get_repeated_statuses(app, 3) == [200, 200, 429]
    assert len(events) == 3
    error_records = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert [record.exc_info[0] for record in error_records] == [ZeroDivisionError]


def test_async_observer_raises_config_error(memory_limiter):
    async def observer(event):
        pass

    with pytest.raises(ConfigError, match="synchronous function"):
        memory_limiter.observe(observer)


async def test_outage_and_recovery_each_emit_one_event(redis_process):
    limiter = Limiter(redis_process.url, timeout=10)
    events = record_events(limiter)
    redis_process.kill()
    await limiter.hit("9/minute", "user-a")
    await limiter.hit("9/minute", "user-a")
    redis_process.start()
    await wait_until_async(lambda: isinstance(events[-1], Recovery))
    assert [type(event) for event in events] == [Outage, Decided, Decided, Recovery]
    assert events[1].decision.degraded
