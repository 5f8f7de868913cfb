"""The dashboard's ASGI app: authorization, routes and endpoints."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from inspect import isawaitable
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from ratelimit_asgi._support.background import run_in_background
from ratelimit_asgi._support.logger import logger
from ratelimit_asgi.core.decision import Usage
from ratelimit_asgi.errors import ConfigError, StoreError
from ratelimit_asgi.inspection.client_keys import list_candidate_keys
from ratelimit_asgi.inspection.inventory import AttachedRule, RouteInventory
from ratelimit_asgi.keys.builtin import PROXIES_KEY
from ratelimit_asgi.limiter import Limiter
from ratelimit_asgi.metrics.instruments import require_limiter
from ratelimit_asgi.rules.options import RequestFunction, require_callable
from ratelimit_asgi.rules.paths import get_route_path

from .history import History, HistoryReader
from .recorder import get_recorder
from .statistics import build_statistics, measure_latency
from .usage import describe_clients, find_usages
from .validation import read_fields, read_minute_count, require_same_origin

type _Handler = Callable[[Request], Awaitable[Response]]

_REQUEST_KEY = "ratelimit_asgi.dashboard_request"
_RESPONSE_HEADERS = frozendict(
    {
        "cache-control": "no-store",
        "content-security-policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
        "x-content-type-options": "nosniff",
    }
)
_MEDIA_TYPES = frozendict(
    html="text/html", css="text/css", js="text/javascript", svg="image/svg+xml"
)


class Dashboard:
    """An ASGI app to mount under any prefix. Creating one starts recording in this process.

    `authorize` is a sync or async function that is called with every `Request`. A false result
    causes a 403. It may also return a `Response` to send instead, or raise `HTTPException`.
    """

    def __init__(self, limiter: Limiter, *, authorize: RequestFunction[object]) -> None:
        require_limiter(limiter)
        self._authorize = require_callable(authorize, "authorize")
        self._enforcer, self._engine = limiter.enforcer, limiter.engine
        self._recorder = get_recorder(limiter.engine)
        self._history_reader = HistoryReader(self._recorder.get_buffer())
        self._declared_rules: list[AttachedRule] | None = None
        routes = [
            *_build_file_routes(),
            _build_api_route("GET", "statistics", self._get_statistics),
            _build_api_route("POST", "lookup", self._look_up_client),
            _build_api_route("POST", "reset", partial(self._reset_client, only_bans=False)),
            _build_api_route("POST", "unban", partial(self._reset_client, only_bans=True)),
        ]
        self._router = Router(routes, redirect_slashes=False, default=_Endpoint(_handle_unmatched))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            # An empty router rejects a WebSocket, and implements the lifespan protocol.
            await Router()(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            if (response := await self._check_authorization(request)) is None:
                # With "app" in its scope, a route raises its 405 instead of sending plain text.
                await self._router({**scope, "app": self, _REQUEST_KEY: request}, receive, send)
                return
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        except ClientDisconnect:
            return
        await _send_response(response, request, send)

    async def _check_authorization(self, request: Request) -> Response | None:
        """Return `None` if `request` is authorized, or the response that `authorize` returned."""
        request.scope[PROXIES_KEY] = self._enforcer.proxies
        result = self._authorize(request)
        result = await result if isawaitable(result) else result
        if isinstance(result, Response):
            return result
        if not result:
            raise HTTPException(403, "You are not authorized to use this dashboard.")
        return None

    async def _get_statistics(self, request: Request) -> Response:
        minute_count = read_minute_count(request)
        history = await self._read_history()
        latency = None if history.error else await measure_latency(self._engine)
        handle = self._engine.get_store_handle()
        return JSONResponse(build_statistics(history, minute_count, handle, latency))

    async def _look_up_client(self, request: Request) -> Response:
        # This is a POST because the input may be a secret, and URLs are logged.
        usages = await self._find_usages(request, await read_fields(request))
        rules = self._get_declared_rules(request.scope)
        return JSONResponse({"clients": describe_clients(usages, rules)})

    async def _reset_client(self, request: Request, only_bans: bool) -> Response:
        fields = await read_fields(request)
        if "key" not in fields:
            raise HTTPException(400, '"key" is required; use a key that a lookup returned.')
        selected = [
            usage
            for usage in await self._find_usages(request, fields)
            if fields.get("rule") in (None, usage.policy.name)
            and (usage.policy.limit.is_ban or not only_bans)
        ]
        cleared = await self._engine.reset_usage(selected)
        rule_names = sorted({usage.policy.name for usage in cleared})
        if rule_names:
            action = "unbanned" if only_bans else "reset"
            logger.info("The dashboard %s %s in %r.", action, fields["key"], rule_names)
        return JSONResponse({"cleared": rule_names})

    async def _find_usages(self, request: Request, fields: dict[str, str]) -> list[Usage]:
        """Return the usage of the stored `key` in `fields`, or of the `client` as entered."""
        rules = self._get_declared_rules(request.scope)
        if "key" in fields:
            if not re.fullmatch("[!-~]{1,400}", fields["key"]):
                raise HTTPException(400, '"key" is invalid; use a key that a lookup returned.')
            keys = [fields["key"]]
        else:
            key_functions = [self._enforcer.default_key, *(rule.key for rule in rules)]
            try:
                keys = list_candidate_keys([fields.get("client", "")], key_functions)
            except ConfigError:
                raise HTTPException(400, "Enter an address, a user, an API key or a key.") from None
        return await find_usages(keys, self._engine, await self._read_history(), rules)

    async def _read_history(self) -> History:
        if self._history_reader.buffer is not (buffer := self._recorder.get_buffer()):
            self._history_reader = HistoryReader(buffer)
        return await asyncio.wrap_future(run_in_background(self._history_reader.read_history()))

    def _get_declared_rules(self, scope: Scope) -> list[AttachedRule]:
        if self._declared_rules is None:
            # "router" is the outermost router. "app" is the innermost app, and has middleware.
            self._declared_rules = [
                rule
                for name in ("router", "app")
                if name in scope
                for rule in RouteInventory(scope[name]).rules
                if rule.enforcer is self._enforcer
            ]
        return self._declared_rules


@dataclass(frozen=True)
class _Endpoint:
    """An ASGI app that calls `handler` with the `Request` that `authorize` received.

    Starlette's own adapter would lose a body that `authorize` has read, and would pass errors to
    the enclosing app's exception handlers.
    """

    handler: _Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = scope[_REQUEST_KEY]
        await _send_response(await self.handler(request), request, send)


def _build_api_route(method: str, name: str, handler: _Handler) -> Route:
    async def handle_request(request: Request) -> Response:
        require_same_origin(request)
        try:
            return await handler(request)
        except StoreError as error:
            raise HTTPException(503, f"The store is unavailable: {error}") from None

    return Route(f"/api/{name}", _Endpoint(handle_request), methods=[method])


def _build_file_routes() -> Iterator[Route]:
    package = files("ratelimit_asgi")
    for file in [package / "theme.css", *(package / "dashboard/static").iterdir()]:
        path = "/" if file.name == "index.html" else f"/{file.name}"
        media_type = _MEDIA_TYPES.get(file.name.rpartition(".")[2])
        handler = partial(_build_file_response, file.read_bytes(), media_type)
        yield Route(path, _Endpoint(handler), methods=["GET"])


async def _build_file_response(
    content: bytes, media_type: str | None, request: Request
) -> Response:
    return Response(content, media_type=media_type)


async def _handle_unmatched(request: Request) -> Response:
    """Add a missing trailing slash to the page's URL, as its links are relative, or raise a 404."""
    if get_route_path(request.scope) != "/":
        raise HTTPException(404)
    # The router's own redirect is absolute, which is wrong behind a proxy that rewrites URLs.
    return RedirectResponse(f"./{quote(request.scope['path'].rpartition('/')[2])}/")


async def _send_response(response: Response, request: Request, send: Send) -> None:
    response.headers.update(_RESPONSE_HEADERS)
    await response(request.scope, request.receive, send)
