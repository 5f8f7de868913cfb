"""Detects likely configuration mistakes in a route inventory."""

from collections.abc import Iterator
from typing import Literal, TypedDict

from ratelimit_asgi.inspection.inventory import RouteEntry, RouteInventory
from ratelimit_asgi.inspection.reachability import find_unreachable_limits

from .formatting import format_limits

type FindingKind = Literal["no_limit", "bypassed_limit", "unreachable_limit", "unmatched_rule"]


class Finding(TypedDict):
    """One item of `findings` in the output of `routes --json`."""

    kind: FindingKind
    method: str
    path: str
    message: str


def iterate_findings(inventory: RouteInventory) -> Iterator[Finding]:
    """Yield the findings for each route in order, and then those for unmatched rules."""
    for entry in inventory.entries:
        for kind, message in _check_route(inventory, entry):
            yield Finding(kind=kind, method=entry.method, path=entry.template, message=message)
    for rule in inventory.unmatched_rules:
        methods = ",".join(sorted(rule.methods or "*"))
        path = rule.path.text if rule.path else "/*"
        message = f"the rule {', '.join(format_limits(rule))} for {methods} {path} meets no route"
        yield Finding(kind="unmatched_rule", method=methods, path=path, message=message)


def _check_route(inventory: RouteInventory, entry: RouteEntry) -> Iterator[tuple[FindingKind, str]]:
    route = f"{entry.method} {entry.template}"
    if entry.status == "unlimited":
        yield "no_limit", f"{route} has no limit"
    elif entry.status == "partly limited":
        yield "no_limit", f"some requests to {route} meet no limit"
    if bypassed_rules := inventory.list_bypassed_rules(entry):
        limits = dict.fromkeys(limit for rule in bypassed_rules for limit in format_limits(rule))
        message = (
            f"{route} bypasses {', '.join(limits)}: move @limiter.limit below the route's "
            "decorator, or register the function that limiter.limit returns"
        )
        yield "bypassed_limit", message
    for attached in entry.coverage:
        for limit, outer_limit in find_unreachable_limits(inventory, entry, attached).items():
            message = f"{route} cannot reach {limit}: the middleware allows {outer_limit}"
            yield "unreachable_limit", message
