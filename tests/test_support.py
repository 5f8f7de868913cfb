"""The wait queue, the bounded cache and the fork callbacks in `ratelimit_asgi._support`."""

import os

import pytest

from ratelimit_asgi._support import fork
from ratelimit_asgi._support.cache import BoundedCache
from ratelimit_asgi._support.wait_queue import WaitQueue


def build_queue(**tickets):
    queue = WaitQueue()
    for waiter, ticket in tickets.items():
        queue.add(waiter, ticket)
    return queue


def list_waiters(queue):
    waiters, waiter = [], queue.get_first()
    while waiter is not None:
        waiters.append(waiter)
        waiter = queue.get_next(waiter)
    return waiters


def test_empty_queue_has_no_first_waiter():
    queue = WaitQueue()
    assert (len(queue), queue.get_first()) == (0, None)


def test_queue_orders_by_ticket_then_by_arrival():
    queue = build_queue(d=2, c=1, b=2, a=1, e=0)
    assert (len(queue), list_waiters(queue)) == (5, ["e", "c", "a", "d", "b"])


def test_queue_accepts_waiters_that_have_no_ordering():
    queue, waiters = WaitQueue(), [object() for _ in range(3)]
    for waiter in waiters:
        queue.add(waiter)
    queue.discard(waiters.pop(1))
    assert list_waiters(queue) == waiters


@pytest.mark.parametrize(
    ("waiter", "expected"), [("a", "bc"), ("b", "ac"), ("c", "ab"), ("absent", "abc")]
)
def test_discard_removes_only_that_waiter_and_is_idempotent(waiter, expected):
    queue = build_queue(a=0, b=0, c=0)
    for _ in range(2):
        queue.discard(waiter)
        assert (len(queue), list_waiters(queue)) == (len(expected), list(expected))


def test_waiter_added_again_follows_equal_tickets():
    queue = build_queue(a=0, b=0, c=1)
    queue.discard("a")
    queue.add("a")
    assert list_waiters(queue) == ["b", "a", "c"]


def test_cache_put_stores_and_returns_value():
    cache, value = BoundedCache(2), object()
    assert cache.put("a", value) is value
    assert cache == {"a": value}


def test_put_into_full_cache_keeps_only_new_entry():
    cache = BoundedCache(2)
    cache.put("a", 1)
    cache.put("b", 2)
    assert cache == {"a": 1, "b": 2}
    cache.put("c", 3)
    assert cache == {"c": 3}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_fork_callbacks_run_in_registration_order_in_child_only(monkeypatch):
    monkeypatch.setattr(fork, "_callbacks", [])
    calls = []

    def record_first_call():
        calls.append("first")

    assert fork.call_after_fork(record_first_call) is record_first_call
    fork.call_after_fork(lambda: calls.append("second"))
    child_pid = os.fork()
    if child_pid == 0:
        os._exit(0 if calls == ["first", "second"] else 1)
    _, wait_status = os.waitpid(child_pid, 0)
    assert (os.waitstatus_to_exitcode(wait_status), calls) == (0, [])
