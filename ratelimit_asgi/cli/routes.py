"""Builds and prints the report of the `routes` command."""

import json
from collections.abc import Sequence
from typing import Literal, TypedDict

from ratelimit_asgi import keys
from ratelimit_asgi.inspection.inventory import AttachedRule, RouteEntry, RouteInventory, Status
from ratelimit_asgi.inspection.reachability import find_unreachable_limits
from ratelimit_asgi.rules.paths import PathPattern

from .findings import Finding, iterate_findings
from .formatting import format_function, format_limits, print_table

_LABELS_BY_STATUS: dict[Status, str] = {
    "unlimited": "NO LIMIT",
    "partly limited": "PARTLY LIMITED",
    "exempt": "exempt",
}


class RuleRow(TypedDict):
    """One rule as it applies to one route."""

    name: str | None
    counted_as: list[str]
    """The names in the rule's stored keys, including default names."""
    source: Literal["middleware", "route"]
    limits: list[str]
    key: str
    cost: int | None
    """`None` if a function computes the cost."""
    ban: str | None
    conditional: bool
    shadow: bool
    partial: bool
    """Whether the rule matches only some of the route's requests."""
    enabled: bool
    unreachable: dict[str, str]
    """Maps each unreachable limit to the middleware limit that refuses first."""


class RouteRow(TypedDict):
    """One method of one route, with its rules in execution order."""

    method: str
    path: str
    status: Status
    rules: list[RuleRow]


class RouteReport(TypedDict):
    """The output of `routes --json`."""

    routes: list[RouteRow]
    findings: list[Finding]


def build_route_report(inventory: RouteInventory, ignored_paths: Sequence[str]) -> RouteReport:
    """Return every route, and the findings whose path matches no pattern in `ignored_paths`."""
    patterns = [PathPattern(path) for path in ignored_paths]
    return RouteReport(
        routes=[_build_route_row(inventory, entry) for entry in inventory.entries],
        findings=[
            finding for finding in iterate_findings(inventory) if not _is_ignored(finding, patterns)
        ],
    )


def print_route_report(report: RouteReport, *, as_json: bool) -> None:
    """Print `report` as JSON, or as a table followed by the findings."""
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print_table(
        ("METHOD", "PATH", "LIMITS"),
        [(route["method"], route["path"], _format_rules(route)) for route in report["routes"]],
    )
    finding_count = len(report["findings"])
    print(f"\n{finding_count or 'No'} finding{'' if finding_count == 1 else 's'}")
    for finding in report["findings"]:
        print(f"  {finding['message']}")


def _is_ignored(finding: Finding, patterns: list[PathPattern]) -> bool:
    template = finding["path"]
    path = template[template.find("/") :]  # A template may start with a host.
    return any(pattern.text == path or pattern.match(path) for pattern in patterns)


def _build_route_row(inventory: RouteInventory, entry: RouteEntry) -> RouteRow:
    return RouteRow(
        method=entry.method,
        path=entry.template,
        status=entry.status,
        rules=[_build_rule_row(inventory, entry, attached) for attached in entry.coverage],
    )


def _build_rule_row(
    inventory: RouteInventory, entry: RouteEntry, attached: AttachedRule
) -> RuleRow:
    rule = attached.rule
    unreachable = find_unreachable_limits(inventory, entry, attached)
    return RuleRow(
        name=rule.name,
        counted_as=list(dict.fromkeys(attached.bound.names)),
        source="middleware" if attached.is_middleware else "route",
        limits=format_limits(rule),
        key=format_function(attached.key),
        cost=rule.cost if rule.cost_provider is None else None,
        ban=rule.ban.span if rule.ban else None,
        conditional=rule.when is not None or rule.count_if is not None,
        shadow=rule.shadow,
        partial=not entry.coverage[attached],
        enabled=attached.enforcer.enabled,
        unreachable={str(limit): str(outer_limit) for limit, outer_limit in unreachable.items()},
    )


def _format_rules(route: RouteRow) -> str:
    items = [_LABELS_BY_STATUS.get(route["status"]), *map(_format_rule, route["rules"])]
    return "; ".join(filter(None, items))


def _format_rule(rule: RuleRow) -> str:
    limits = [
        f"{limit} UNREACHABLE" if limit in rule["unreachable"] else limit
        for limit in rule["limits"]
    ]
    conditions_by_label = {
        repr(rule["name"]): rule["name"] is not None,
        f"by {rule['key']}": rule["key"] != repr(keys.user_or_ip),
        f"cost {'varies' if rule['cost'] is None else rule['cost']}": rule["cost"] != 1,
        "bans": rule["ban"] is not None,
        "conditional": rule["conditional"],
        "shadow": rule["shadow"],
        "some requests": rule["partial"],
        "limiter disabled": not rule["enabled"],
    }
    labels = [label for label, applies in conditions_by_label.items() if applies]
    return f"{', '.join(limits)} ({', '.join([rule['source'], *labels])})"
