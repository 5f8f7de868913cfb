"""The integration that wraps an entire ASGI app."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Never

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ratelimit_asgi._support.validation import ensure_list
from ratelimit_asgi.asgi.charge import CONTEXT_KEY
from ratelimit_asgi.asgi.context import MiddlewareContext
from ratelimit_asgi.asgi.cors import InnerCors, expose_limit_headers
from ratelimit_asgi.asgi.delay import CLIENT_DISCONNECTED
from ratelimit_asgi.asgi.responses import RateLimitExceeded
from ratelimit_asgi.asgi.routes import get_app_root_path, get_mount_label
from ratelimit_asgi.asgi.startup import fail_startup, may_be_building_stack
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.limiter import DefaultLimiter, Limiter
from ratelimit_asgi.rules.names import build_middleware_location
from ratelimit_asgi.rules.options import reject_unknown_options
from ratelimit_asgi.rules.paths import PathPattern
from ratelimit_asgi.rules.rule import Rule, RuleLimit
from ratelimit_asgi.rules.rule_set import RuleSet

_CLOSE_CODE_POLICY_VIOLATION = 1008


@dataclass(frozen=True, slots=True)
class _MountState:
    """What depends on the middleware's position in the app, which only a request reveals."""

    rule_set: RuleSet
    used_names: Counter[str]
    root_path: str | None
    inner_cors: InnerCors


class RateLimitMiddleware:
    """Limits requests before they are routed, and adds every limit's headers to the response.

    limit    a limit per client for the entire app
    rules    additional `Rule`s; every one that matches applies
    exempt   paths that this middleware does not limit
    limiter  the store and the settings; by default those of `Limiter()`
    """

    def __init__(
        self,
        app: ASGIApp,
        limit: RuleLimit | None = None,
        *,
        rules: Iterable[Rule] = (),
        exempt: str | Iterable[str] = (),
        limiter: Limiter | None = None,
        **unknown: Never,
    ) -> None:
        self.app = app
        self._mount_state: _MountState | None = None
        self._config_error: ConfigError | None = None
        try:
            reject_unknown_options(unknown, RateLimitMiddleware, Limiter, Rule)
            if limiter is None and limit is None and not rules:
                raise ConfigError("RateLimitMiddleware has no rules; give it limit='100/minute'")
            if not isinstance(limiter, Limiter | None):
                raise ConfigError(f"limiter is a {type(limiter).__name__}; give Limiter(store_url)")
            self._rules = _build_middleware_rules(limit, rules)
            self._exempt = [PathPattern(path) for path in ensure_list(exempt)]
        except ConfigError as error:
            if not may_be_building_stack(app):
                raise
            self._config_error, limiter = error, None
        self.limiter = limiter or DefaultLimiter()
        self.enforcer = self.limiter.enforcer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" and scope["type"] != "websocket":
            if self._config_error is not None and scope["type"] == "lifespan":
                await fail_startup(self._config_error, receive, send)
                raise self._config_error
            await self.app(scope, receive, send)
            return
        state = self._mount_state or self._create_mount_state(scope)
        context, is_owner = scope.get(CONTEXT_KEY), False
        if context is None or context.is_finished or not isinstance(context, MiddlewareContext):
            context = scope[CONTEXT_KEY] = MiddlewareContext(send, state.used_names)
            is_owner = True
        try:
            rule_set = state.rule_set
            match = rule_set.uniform_match or rule_set.match_request(scope, state.root_path)
            try:
                admitted = self.enforcer.enforce(match, context, scope, receive)
                while not isinstance(admitted, bool):
                    admitted = self.enforcer.resume(await admitted, context, receive)
            except RateLimitExceeded:
                raise
            except (HTTPException, ClientDisconnect) as error:
                await _send_error(error, scope, receive, state.inner_cors.wrap_send(scope, send))
                return
            if context.receive is not None:
                receive, context.receive = context.receive, None
            if admitted:
                await self.app(scope, receive, context.forward_message if is_owner else send)
            else:
                send = state.inner_cors.wrap_send(scope, send)
                await self.enforcer.responder.send_refusal(context.results, scope, receive, send)
        except RateLimitExceeded as refusal:
            # From `acquire` in a rule's function, or in a framework that is not built on Starlette.
            if context.status:
                raise
            context.status = refusal.status_code
            await refusal(scope, receive, state.inner_cors.wrap_send(scope, send))
        finally:
            if is_owner:
                if context.reservations:
                    await context.finish()
                context.is_finished = True
                del context.send  # It refers to the scope, and the cycle would outlive the request.

    def build_rule_set(self, mount_label: str, used_names: Counter[str]) -> RuleSet:
        """Return the rules as they are named under the mount `mount_label` ("" for the root app).

        `used_names` has the default names of the enclosing middlewares, and gains this one's.
        """
        if self._config_error is not None:
            raise ConfigError(*self._config_error.args)
        located = [(rule, build_middleware_location(rule, mount_label)) for rule in self._rules]
        return RuleSet(self.enforcer.bind_rules(located, used_names), self._exempt)

    def _create_mount_state(self, scope: Scope) -> _MountState:
        used_names = getattr(scope.get(CONTEXT_KEY), "used_names", None)
        used_names = Counter[str]() if used_names is None else used_names
        rule_set = self.build_rule_set(get_mount_label(self, scope), used_names)
        expose_limit_headers(scope)
        root_path = get_app_root_path(self.app)
        self._mount_state = _MountState(rule_set, used_names, root_path, InnerCors(self.app))
        return self._mount_state


def _build_middleware_rules(limit: RuleLimit | None, rules: Iterable[Rule]) -> list[Rule]:
    all_rules = [] if limit is None else [limit if isinstance(limit, Rule) else Rule(limit)]
    for rule in ensure_list(rules):
        if not isinstance(rule, Rule):
            raise ConfigError(
                f"{rule!r} in rules is not a Rule; write Rule('5/minute', path='/login')"
            )
        all_rules.append(rule)
    for rule in all_rules:
        for dependency in rule.list_dependencies():
            raise ConfigError(
                f"{dependency.option}=Depends(...) cannot work in the middleware, which runs "
                "before routing; give a function of the request, or use limiter.depends(...)"
            )
    return all_rules


async def _send_error(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    """Respond as a route would, when a rule's function raises or the client disconnects."""
    if not isinstance(error, HTTPException):
        error = HTTPException(CLIENT_DISCONNECTED)
    with suppress(OSError):  # ASGI servers raise this if the client has disconnected.
        if scope["type"] == "http":
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            await response(scope, receive, send)
        else:
            await send({"type": "websocket.close", "code": _CLOSE_CODE_POLICY_VIOLATION})
