"""An in-process ASGI client that calls an app as a server does and records its messages."""

import asyncio
import json
from urllib.parse import urlencode

import httpx2
from starlette.datastructures import Headers

PEER = "192.0.2.1"
"""The default client address."""

_HANDSHAKE_STATUSES = {"websocket.accept": 101, "websocket.close": 403}


class Exchange:
    """One request and the response messages that the app has sent so far."""

    def __init__(self, scope, request_messages):
        self.messages = []
        self.received_chunk_count = 0
        """The number of request messages that the app has read."""
        self.response_complete = asyncio.Event()
        self._scope = scope
        self._request_messages = request_messages
        self._disconnected = asyncio.Event()

    async def run(self, app):
        """Call `app` in the current task, and return this exchange when `app` returns."""
        await app(self._scope, self._receive, self._send)
        return self

    def disconnect(self):
        """Deliver `http.disconnect` once the app has read the request body."""
        self._disconnected.set()

    @property
    def status(self):
        """The response status, or `None` if the response has not started."""
        if not self.messages:
            return None
        return _HANDSHAKE_STATUSES.get(self.messages[0]["type"]) or self.messages[0]["status"]

    @property
    def headers(self):
        raw_headers = self.messages[0].get("headers") if self.messages else None
        return Headers(raw=list(raw_headers or ()))

    @property
    def body(self):
        return b"".join(message.get("body", b"") for message in self.messages)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        """The `error` object in the body of a refusal."""
        return self.json["error"]

    @property
    def remaining(self):
        """The value of `X-RateLimit-Remaining`, which must occur exactly once."""
        [remaining] = self.headers.getlist("x-ratelimit-remaining")
        return int(remaining)

    async def _receive(self):
        if self.received_chunk_count < len(self._request_messages):
            self.received_chunk_count += 1
            return self._request_messages[self.received_chunk_count - 1]
        await self._disconnected.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        self.messages.append(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.response_complete.set()


class BackgroundExchange(Exchange):
    """An exchange that runs in its own `task`. Await it to wait until the app returns."""

    def __init__(self, app, scope, request_messages):
        super().__init__(scope, request_messages)
        self.task = asyncio.create_task(self.run(app))

    def __await__(self):
        return asyncio.wait_for(self.task, timeout=20).__await__()


def build_scope(target="/", headers=(), peer=PEER, query=None, **overrides):
    """Return an HTTP scope for `target`, a path with an optional query string.

    `headers` is a dict or a list of pairs, and `peer=None` means no client address. The dict
    `query` replaces the query string of `target`. `overrides` are additional scope entries.
    """
    path, _, query_string = target.partition("?")
    pairs = headers.items() if isinstance(headers, dict) else headers
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "path": path,
        "raw_path": path.encode(errors="replace"),
        "root_path": "",
        "query_string": (urlencode(query) if query else query_string).encode(),
        "headers": [(name.lower().encode(), value.encode("latin-1")) for name, value in pairs],
        "client": peer and (peer, 50_000),
        "server": ("app.test", 80),
    } | overrides


def _build_body_messages(body):
    chunks = body if isinstance(body, list) else [body]
    messages = [{"type": "http.request", "body": chunk, "more_body": True} for chunk in chunks]
    del messages[-1]["more_body"]
    return messages


async def send_request(app, target="/", method="GET", *, body=b"", **scope_options):
    """Send one request in the current task, and return the finished `Exchange`.

    `body` is bytes or a list of chunks. `scope_options` are passed to `build_scope`.
    """
    scope = build_scope(target, method=method, **scope_options)
    return await Exchange(scope, _build_body_messages(body)).run(app)


def start_request(app, target="/", method="GET", *, body=b"", **scope_options):
    """Like `send_request`, but return a `BackgroundExchange` immediately."""
    scope = build_scope(target, method=method, **scope_options)
    return BackgroundExchange(app, scope, _build_body_messages(body))


async def open_websocket(app, target="/", *, denial=True, **scope_options):
    """Open a WebSocket, close it immediately, and return the finished `Exchange`.

    `denial` is whether the server supports the denial response extension.
    """
    extensions = {"websocket.http.response": {}} if denial else {}
    scope = build_scope(target, type="websocket", extensions=extensions, **scope_options)
    messages = [{"type": "websocket.connect"}, {"type": "websocket.disconnect", "code": 1000}]
    return await Exchange(scope, messages).run(app)


async def get_statuses(app, *targets, **request_options):
    """Request each target, such as "/a" or "POST /a", in order. Return the statuses."""
    statuses = []
    for target in targets:
        method, _, path = target.rpartition(" ")
        statuses.append((await send_request(app, path, method or "GET", **request_options)).status)
    return statuses


async def get_statuses_by(app, option, values, **request_options):
    """Send one request for each value of the `send_request` option. Return the statuses."""
    return [
        (await send_request(app, **{option: value}, **request_options)).status for value in values
    ]


async def get_repeated_statuses(app, request_count, peer=PEER):
    """Request `/` from the address `peer` `request_count` times. Return the statuses."""
    return await get_statuses(app, *["/"] * request_count, peer=peer)


def create_httpx_client(app, address=PEER, **options):
    """Return an in-process httpx client, for tests that need forms, JSON bodies or auth."""
    transport = httpx2.ASGITransport(app, client=(address, 50_000))
    return httpx2.AsyncClient(transport=transport, **{"base_url": "http://testserver"} | options)


async def minimal_app(scope, receive, send):
    """Respond with 200, using no framework and omitting the optional `headers` entry."""
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"ok"})
