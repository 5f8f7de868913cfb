"""A limited route whose requests a test can block, queue and disconnect."""

import asyncio
from collections import defaultdict

from starlette.responses import PlainTextResponse

from ratelimit_asgi.core.waiter import _queues
from tests.support.asgi import PEER, start_request
from tests.support.integrations import Integration
from tests.support.polling import wait_until_async


def get_user(connection):
    """Return the query parameter `user`, or `None`. For use as a key function."""
    return connection.query_params.get("user")


def get_token_count(connection):
    """Return the query parameter `tokens`, or 1. For use as a cost function."""
    return int(connection.query_params.get("tokens", 1))


def get_waiters():
    """Return the entries of all wait queues in this process."""
    return {waiter for queue in _queues.copy().values() for waiter in queue._sort_keys.copy()}


def count_waiters():
    """Return the number of requests and `acquire` calls that are queued in this process."""
    return len(get_waiters())


class LimitedRoute:
    """An `app` with `rules` on POST `/`. `integration` is an `Integration` or its name.

    A request with the query parameter `block=name` stays in the endpoint until `unblock(name)`.
    The endpoint then awaits `respond(request)`, if given. If that returns no response, the
    query parameter `status` sets the status.
    """

    def __init__(self, limiter, integration, *rules, respond=None):
        if isinstance(integration, str):
            integration = Integration(integration)
        self.entered_names = []
        """The `block` parameter, or `None`, of each request that reached the endpoint."""
        self._exchanges = []
        self._events = defaultdict(asyncio.Event)

        async def handle_request(request):
            name, status = request.query_params.get("block"), request.query_params.get("status")
            self.entered_names.append(name)
            if name:
                await self.get_event(name).wait()
            response = respond and await respond(request)
            # Without a middleware, a dependency cannot add headers to a `Response` object.
            if response is None and (status or integration.name != "dependency"):
                return PlainTextResponse("ok", int(status or 200))
            return response

        self.app = integration.build_app_with_routes(limiter, {"POST /": rules}, handle_request)

    def send_request(self, *, peer=PEER, body=b"", **query):
        """Start a request with the parameters `query`, and return its `BackgroundExchange`."""
        exchange = start_request(self.app, "/", "POST", peer=peer, body=body, query=query)
        self._exchanges.append(exchange)
        return exchange

    async def get_statuses(self, request_count, **options):
        """Send `request_count` requests in sequence, and return their statuses."""
        return [(await self.send_request(**options)).status for _ in range(request_count)]

    async def start_blocked_request(self, name, **options):
        """Start a request, and return its exchange once it is blocked in the endpoint."""
        exchange = self.send_request(block=name, **options)
        await wait_until_async(lambda: name in self.entered_names or exchange.task.done())
        assert name in self.entered_names, f"request {name!r} got status {exchange.status}"
        return exchange

    async def start_queued_request(self, name, **options):
        """Start a request, and return its exchange once it is queued for a slot."""
        previous_waiters = get_waiters()
        exchange = self.send_request(block=name, **options)

        def has_skipped_queue():
            return exchange.task.done() or name in self.entered_names

        await wait_until_async(lambda: get_waiters() - previous_waiters or has_skipped_queue())
        assert not has_skipped_queue(), f"request {name!r} was not queued: {exchange.status=}"
        return exchange

    def get_event(self, name):
        """Return the `asyncio.Event` that `unblock(name)` sets."""
        return self._events[name]

    def unblock(self, *names):
        """Let current and future requests with these `block` names continue."""
        for name in names:
            self.get_event(name).set()

    async def cancel_requests(self):
        """Cancel every unfinished request, and wait for it to end."""
        tasks = [exchange.task for exchange in self._exchanges]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
