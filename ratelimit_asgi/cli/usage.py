"""Reads and resets one client's counters and bans in the stores that an app uses."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple, NotRequired, TypedDict

from ratelimit_asgi import keys
from ratelimit_asgi.algorithms.rates import MAX_AMOUNT
from ratelimit_asgi.core.decision import Usage
from ratelimit_asgi.core.engine import Engine
from ratelimit_asgi.errors import ConfigError, StoreError
from ratelimit_asgi.inspection.client_keys import list_candidate_keys
from ratelimit_asgi.stores import SharedStore, Store
from ratelimit_asgi.stores.steps import EVERYONE

from .formatting import redact_message
from .selection import Selection

# The limiter's own timeout may be too short for a first connection from another network.
_TIMEOUT_SECONDS = 5


class UsageRow(TypedDict):
    """One item of `counts` in the output of `inspect --json` and `reset --json`."""

    rule: str
    limit: str
    key: str
    used: int | None
    """`None` for a ban, or if the usage depends on an unknown rate."""
    remaining: int | None
    """`None` for a ban, or if the capacity is unknown."""
    refusal: str | None
    """The `type` of the refusal that the next hit would receive, or `None` if it is allowed."""
    retry_after: float | None
    reset_after: float
    shadow: bool
    cleared: NotRequired[bool]
    """Present only in the output of `reset`."""


class _ClientUsage(NamedTuple):
    """The counters in use that `engine` read for `selection`."""

    selection: Selection
    engine: Engine
    client_usages: list[Usage]
    shared_usages: list[Usage]
    """The counters under `keys.everyone`, unless that is the requested client."""


async def collect_usage_rows(
    selections: list[Selection], client_parts: Sequence[str], *, reset: bool
) -> list[UsageRow]:
    """Return the counters in use for `client_parts`. If `reset` is true, also clear them."""
    # Read every store first, so that a failed or ambiguous read causes no partial reset.
    results = [await _read_client_usage(selection, client_parts) for selection in selections]
    rows = []
    for selection, engine, client_usages, shared_usages in results:
        with _annotate_store_error(selection.store):
            cleared_usages = await engine.reset_usage(client_usages) if reset else []
        for usage in *client_usages, *shared_usages:
            row = _build_row(usage, selection)
            if reset:
                row["cleared"] = usage in cleared_usages
            rows.append(row)
    return rows


@contextmanager
def _annotate_store_error(store: Store) -> Generator[None]:
    try:
        yield
    except StoreError as error:
        raise StoreError(f"cannot use {store}: {redact_message(str(error))}") from None


async def _read_client_usage(selection: Selection, client_parts: Sequence[str]) -> _ClientUsage:
    key_functions = [selection.enforcer.default_key, *(rule.key for rule in selection.rules)]
    candidate_keys = list_candidate_keys(client_parts, key_functions)
    shared_policies = [
        policy
        for attached in selection.rules
        if attached.key is keys.everyone and EVERYONE not in candidate_keys
        for policy in attached.bound.list_policies()
    ]
    with _annotate_store_error(selection.store):
        engine = _open_engine(selection)
        candidate_usages = await engine.read_usage(selection.policies, candidate_keys)
        shared_usages = await engine.read_usage(shared_policies, [EVERYONE])
    return _ClientUsage(
        selection,
        engine,
        _resolve_candidates([usage for usage in candidate_usages if usage.in_use], client_parts),
        [usage for usage in shared_usages if usage.in_use],
    )


def _open_engine(selection: Selection) -> Engine:
    store = selection.store
    # Opening an empty directory would create files that the server's user may be unable to write.
    if isinstance(store, SharedStore) and not any(store.folder.glob("*.lmdb")):
        raise StoreError(
            "the directory is empty or unreadable; run this command on the server's host, "
            "as the server's user"
        )
    return selection.enforcer.engine.copy_with_timeout(_TIMEOUT_SECONDS)


def _resolve_candidates(usages: list[Usage], client_parts: Sequence[str]) -> list[Usage]:
    """Return `usages` in display order, with one key per policy, or raise `ConfigError`.

    A stored key that equals the input takes precedence over other interpretations of it.
    """
    ordered = sorted(
        usages, key=lambda usage: (usage.policy.name, usage.policy.limit.is_ban, usage.policy.id)
    )
    resolved = []
    for _, group in groupby(ordered, lambda usage: usage.policy.id):
        matches = list(group)
        exact_matches = [usage for usage in matches if [usage.decision.key] == list(client_parts)]
        matches = exact_matches or matches
        if len(matching_keys := sorted({usage.decision.key for usage in matches})) > 1:
            raise ConfigError(
                f"the client is ambiguous: {matches[0].policy.name!r} has counters for "
                f"{' and '.join(matching_keys)}; specify one of these keys"
            )
        resolved += matches
    return resolved


def _build_row(usage: Usage, selection: Selection) -> UsageRow:
    limit, decision = usage.policy.limit, usage.decision
    is_probe = usage.policy in selection.probes
    is_capacity_known = not limit.is_ban and limit.capacity != MAX_AMOUNT
    is_usage_known = not (limit.is_ban or (is_probe and limit.usage_depends_on_rate))
    if limit.is_ban:
        limit_text = "ban"
    elif is_probe:
        limit_text = limit.format_without_amount()
    else:
        limit_text = str(limit) if is_capacity_known else f"{limit.rate} {limit.kind}"
    return UsageRow(
        rule=decision.name,
        limit=limit_text,
        key=decision.key,
        used=decision.limit - decision.remaining if is_usage_known else None,
        remaining=decision.remaining if is_capacity_known else None,
        refusal=decision.type,
        retry_after=decision.retry_after,
        reset_after=decision.reset_after,
        shadow=any(
            attached.rule.shadow and decision.name in attached.bound.names
            for attached in selection.rules
        ),
    )
