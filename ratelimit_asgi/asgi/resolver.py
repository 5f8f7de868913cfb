"""Evaluates the functions in a request's rules, to obtain its check and keys."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from starlette.requests import HTTPConnection, Request
from starlette.types import Scope

from ratelimit_asgi.algorithms import Limit, parse_limits
from ratelimit_asgi.algorithms.rates import require_cost
from ratelimit_asgi.keys.builtin import PROXIES_KEY, BuiltinKeyFunction
from ratelimit_asgi.keys.encoding import encode_key
from ratelimit_asgi.keys.proxies import TrustedProxies
from ratelimit_asgi.rules.binding import BoundRule, RuleValues, get_check
from ratelimit_asgi.rules.rule import Dependency, Provider
from ratelimit_asgi.rules.rule_set import ResolvedMatch, RuleMatch

from .context import RequestContext
from .delay import RequestInput
from .receive_buffer import ReceiveBuffer

type InjectedValues = Mapping[Dependency, object]
"""The value that FastAPI computed for each option that is a `Depends`."""

NO_INJECTED_VALUES: InjectedValues = frozendict()


async def resolve_request(
    match: RuleMatch,
    context: RequestContext,
    scope: Scope,
    request_input: RequestInput,
    proxies: TrustedProxies,
    injected: InjectedValues,
) -> ResolvedMatch | None:
    """Call the functions in `match` for the request `scope`, and return its check and keys.

    Return `None` if no rule applies, or if one of the limiter's `allow` functions returns true.
    """
    if not callable(request_input):
        return await _resolve_rules(match.rules, request_input, proxies, injected)
    if scope["type"] != "http":
        return await _resolve_rules(match.rules, HTTPConnection(scope), proxies, injected)
    # A function may read the body, which the app must still receive.
    buffer = ReceiveBuffer(request_input)
    request: Request = Request(scope, buffer.read)
    try:
        return await _resolve_rules(match.rules, request, proxies, injected)
    finally:
        if buffer.has_read:
            context.receive = buffer.replay
            await request.close()


async def _resolve_rules(
    rules: Iterable[BoundRule],
    connection: HTTPConnection,
    proxies: TrustedProxies,
    injected: InjectedValues,
) -> ResolvedMatch | None:
    scope = connection.scope
    scope[PROXIES_KEY] = proxies
    # Rules often share a function, which may query a database, so each is called once.
    values: dict[int, object] = {}

    async def evaluate(provider: Provider) -> object:
        if isinstance(provider, Dependency):
            return injected[provider]
        if id(provider) not in values:
            value: Any = provider(connection)
            # `inspect.isawaitable` would take longer than most functions.
            values[id(provider)] = await value if hasattr(value, "__await__") else value
        return values[id(provider)]

    rule_values: list[RuleValues] = []
    keys: list[str] = []
    for bound in rules:
        for is_allowed in bound.allow_functions:
            if await evaluate(is_allowed):
                return None
        rule = bound.rule
        limits, cost = rule.limits, rule.cost
        if rule.when is not None and not await evaluate(rule.when):
            continue
        if rule.limit_provider is not None:
            if (limit := await evaluate(rule.limit_provider)) is None:
                continue
            limits = parse_limits(cast(Limit, limit))
        if rule.cost_provider is not None:
            cost = require_cost(await evaluate(rule.cost_provider))
        rule_values.append((bound, limits, cost))

        if isinstance(bound.key_provider, BuiltinKeyFunction):
            keys.append(bound.key_provider.read_key(scope, proxies))
        elif (key := await evaluate(bound.key_provider)) is None:
            keys.append(proxies.get_client_key(scope))
        else:
            keys.append(encode_key(key, proxies))
    if not rule_values:
        return None
    check = get_check(*rule_values)
    return ResolvedMatch(check, [keys[index] for index in check.rule_indexes])
