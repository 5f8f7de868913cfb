"""Builds the response of `/api/statistics`."""

from collections import Counter, defaultdict
from contextlib import suppress
from time import perf_counter
from typing import TypedDict
from urllib.parse import unquote

from ratelimit_asgi.algorithms import FixedWindow
from ratelimit_asgi.core.engine import Engine, StoreHandle
from ratelimit_asgi.errors import StoreError
from ratelimit_asgi.metrics.labels import DecisionLabels
from ratelimit_asgi.stores.steps import EVERYONE, Policy

from .history import History
from .snapshot import RefusalRecord, Snapshot, split_shadow_refusals

_MAX_OFFENDER_COUNT = 10


class MinuteStatistics(TypedDict):
    """The request counts of the minute that begins at `start_time`, in Unix seconds."""

    start_time: int
    admitted: int
    refused: int


class RuleStatistics(TypedDict):
    """One rule's decision counts. `shadow` counts the admissions that it would have refused."""

    name: str
    admitted: int
    refused: int
    shadow: int
    causes: dict[str, int]


class Offender(TypedDict):
    """A client's refusal count, and the `name` and `cause` of each rule that refused it."""

    key: str
    label: str
    count: int
    rules: list[dict[str, str]]


class StoreStatus(TypedDict):
    """The state of the store. `latency` is in seconds, or `None` if the store failed."""

    name: str
    error: str | None
    in_outage: bool
    latency: float | None
    degraded_count: int
    worker_count: int


class Statistics(TypedDict):
    """Everything that the page shows, except a client's usage."""

    admitted: int
    refused: int
    shadow: int
    causes: dict[str, int]
    minutes: list[MinuteStatistics]
    rules: list[RuleStatistics]
    offenders: list[Offender]
    shadow_offenders: list[Offender]
    store: StoreStatus


def build_statistics(
    history: History, minute_count: int, handle: StoreHandle, latency: float | None
) -> Statistics:
    """Return the counts of each minute in `history`, and the details of the last `minute_count`."""
    snapshots = list(history.snapshots.values())
    total = Snapshot.merge(snapshots[-minute_count:])
    rules = _rank_rules(total.decisions)
    causes: Counter[str] = Counter()
    for rule in rules:
        causes.update(rule["causes"])
    enforced_refusals, shadow_refusals = split_shadow_refusals(total.refusals)
    return Statistics(
        admitted=total.admitted_count,
        refused=total.refused_count,
        shadow=sum(rule["shadow"] for rule in rules),
        causes=dict(causes.most_common()),
        minutes=[
            MinuteStatistics(
                start_time=minute * 60,
                admitted=snapshot.admitted_count,
                refused=snapshot.refused_count,
            )
            for minute, snapshot in history.snapshots.items()
        ],
        rules=rules,
        offenders=_rank_offenders(enforced_refusals),
        shadow_offenders=_rank_offenders(shadow_refusals),
        store=StoreStatus(
            name=str(handle.store),
            error=history.error,
            in_outage=handle.outage is not None,
            latency=latency,
            degraded_count=total.degraded_count,
            worker_count=max(snapshot.worker_count for snapshot in snapshots[-2:]),
        ),
    )


async def measure_latency(engine: Engine) -> float | None:
    """Return the seconds that the store takes to decide a check, or `None` if it fails."""
    probe = Policy(FixedWindow("1/second"), "probe", engine.get_prefix())
    with suppress(StoreError):
        for _ in range(2):  # The first read may have to connect.
            start_time = perf_counter()
            await engine.read_usage([probe], [EVERYONE])
        return perf_counter() - start_time
    return None


def format_key(key: str) -> str:
    """Return the stored `key` percent-decoded, unless the result is unprintable or invalid."""
    text = unquote(key)
    return text if text.isprintable() and "\ufffd" not in text else key


def _rank_rules(decisions: Counter[DecisionLabels]) -> list[RuleStatistics]:
    rules: dict[str, RuleStatistics] = {}
    for (name, outcome, cause), count in decisions.items():
        rule = rules.setdefault(
            name, RuleStatistics(name=name, admitted=0, refused=0, shadow=0, causes={})
        )
        if outcome == "refused":
            rule["refused"] += count
            rule["causes"][cause] = count
        else:
            rule["admitted"] += count
            if cause == "shadow":
                rule["shadow"] += count
    return sorted(
        rules.values(),
        key=lambda rule: (-rule["refused"], -rule["shadow"], -rule["admitted"], rule["name"]),
    )


def _rank_offenders(refusals: Counter[RefusalRecord]) -> list[Offender]:
    counts: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for record, count in refusals.items():
        counts[record.key][record.rule, record.cause] += count
    return [
        Offender(
            key=key,
            label=format_key(key),
            count=counts[key].total(),
            rules=[
                {"name": name, "cause": cause} for (name, cause), _ in counts[key].most_common()
            ],
        )
        for key in sorted(counts, key=lambda key: (-counts[key].total(), key))[:_MAX_OFFENDER_COUNT]
    ]
