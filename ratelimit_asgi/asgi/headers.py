"""Formats the limit headers: `X-RateLimit-*`, and the IETF draft's `RateLimit` fields."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from string import punctuation
from urllib.parse import quote

from ratelimit_asgi.algorithms import EXPIRES, SECOND, Algorithm
from ratelimit_asgi.core.check import Check
from ratelimit_asgi.core.result import CheckResult, rank_outcome

type Header = tuple[bytes, bytes]

HEADER_NAMES = (
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
    "RateLimit",
    "RateLimit-Policy",
)
RAW_HEADER_NAMES = frozenset(name.lower().encode() for name in HEADER_NAMES)
_SAFE_NAME_CHARACTERS = " " + "".join(set(punctuation) - set('"\\%'))
# Times are rounded up to seconds, or a client would retry too early.
_ROUND_UP = SECOND - 1


def get_limit_headers(results: Sequence[CheckResult]) -> Sequence[Header]:
    """Return the limit headers for one request's `results`. Shadow rules have none."""
    if len(results) == 1 and (result := results[0]).check.has_single_limit:
        _, remaining, refill, expires, _, _ = result.outcomes[0]
        reset, refill = (expires + _ROUND_UP) // SECOND, (refill + _ROUND_UP) // SECOND
        return _format_headers(result.check, (), 0, reset, remaining, refill if refill > 0 else 1)
    if not results:
        return ()
    outcomes = [
        result.outcomes[index] for result in results for index in result.check.enforced_indexes
    ]
    if not outcomes:
        return ()
    limiting = min(outcomes, key=rank_outcome)
    values: list[int] = []
    for _, remaining, refill, _, _, _ in outcomes:
        values += remaining, max((refill + _ROUND_UP) // SECOND, 1)
    first, *others = [result.check for result in results]
    reset = (limiting[EXPIRES] + _ROUND_UP) // SECOND
    return _format_headers(first, tuple(others), outcomes.index(limiting), reset, *values)


def add_limit_headers(headers: Iterable[Header], results: Sequence[CheckResult]) -> list[Header]:
    """Return `headers` with the limit headers for `results`, which replace any of the same name."""
    if not (limit_headers := get_limit_headers(results)):
        return [*headers]
    combined = [header for header in headers if header[0] not in RAW_HEADER_NAMES]
    combined += limit_headers
    return combined


# Within one second, many clients receive the same values.
@lru_cache(maxsize=64)
def _format_headers(
    check: Check, later_checks: tuple[Check, ...], limiting_index: int, reset: int, *values: int
) -> Sequence[Header]:
    """Format the headers for the enforced limits of the checks. `reset` is in Unix seconds.

    `values` has two integers per limit: the remaining units, and the seconds until there are more.
    """
    limit_headers, state_template, policy_header = _build_constant_parts(check, later_checks)
    return (
        limit_headers[limiting_index],
        (b"x-ratelimit-remaining", b"%d" % values[2 * limiting_index]),
        (b"x-ratelimit-reset", b"%d" % reset),
        (b"ratelimit", state_template % values),
        policy_header,
    )


@lru_cache(maxsize=4096)
def _build_constant_parts(
    first: Check, later_checks: tuple[Check, ...]
) -> tuple[list[Header], bytes, Header]:
    """Return each enforced limit's `X-RateLimit-Limit`, a `RateLimit` template, and the policy."""
    checks = first, *later_checks
    policies = [check.steps[index].policy for check in checks for index in check.enforced_indexes]
    name_counts = Counter(policy.name.lower() for policy in policies)
    policy_items, state_items = [], []
    for policy in policies:
        name = policy.name
        # The draft requires names that differ by more than their case.
        if name_counts[name.lower()] > 1:
            name = f"{name} {policy.limit}"
            name_counts[name.lower()] += 1
            name += f" #{name_counts[name.lower()]}" if name_counts[name.lower()] > 1 else ""
        name = quote(name, _SAFE_NAME_CHARACTERS, errors="replace")
        policy_items.append(f'"{name}";{_format_policy_parameters(policy.limit)}')
        state_items.append(f'"{name.replace("%", "%%")}";a=%d;w=%d')
    return (
        [(b"x-ratelimit-limit", b"%d" % policy.limit.capacity) for policy in policies],
        ", ".join(state_items).encode(),
        (b"ratelimit-policy", ", ".join(policy_items).encode()),
    )


def _format_policy_parameters(limit: Algorithm) -> str:
    if limit.holds_slot:
        return f'q={limit.amount};qu="concurrent-requests"'
    # The draft's window is a whole number of seconds.
    return f"q={limit.amount}" + ("" if limit.period % SECOND else f";w={limit.period // SECOND}")
