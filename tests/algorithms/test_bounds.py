"""The proof that an outer limit keeps every client below an inner limit."""

import pytest

from ratelimit_asgi.algorithms import Algorithm, parse_limit


@pytest.mark.parametrize(
    ("outer", "last_reachable", "first_unreachable"),
    [
        ("10/minute", "10/minute", "11/minute"),
        ("10/minute", "600/hour", "601/hour"),
        ("10/minute fixed-window", "20/minute", "21/minute"),
        ("10/minute burst 5", "15/minute", "16/minute"),
        ("10/minute", "10/minute burst 10", "10/minute burst 11"),
        ("10/minute burst 5", "9/minute burst 6", "10/minute burst 6"),
        ("10/day", "310/month quota", "311/month quota"),
        ("10/day quota", "10/day quota", "11/day quota"),
        ("10/day quota in Asia/Tokyo", "20/day quota", "21/day quota"),
        ("5 concurrent", "5 concurrent", "6 concurrent"),
    ],
)
def test_limit_becomes_unreachable_above_outer_bound(outer, last_reachable, first_unreachable):
    results = [
        parse_limit(inner).is_unreachable_behind(parse_limit(outer), outer_cost=1, cost=1)
        for inner in (last_reachable, first_unreachable)
    ]
    assert results == [False, True]


@pytest.mark.parametrize(
    ("outer_cost", "cost", "expected"), [(1, 1, False), (2, 1, True), (2, 2, False)]
)
def test_costs_scale_outer_bound(outer_cost, cost, expected):
    limit = parse_limit("10/minute")
    assert limit.is_unreachable_behind(limit, outer_cost=outer_cost, cost=cost) is expected


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("1/hour", "99/second queue 99"), ("1/hour", "99 concurrent"), ("1 concurrent", "99/second")],
)
def test_leaky_bucket_and_mixed_concurrency_pairs_stay_reachable(outer, inner):
    assert not parse_limit(inner).is_unreachable_behind(parse_limit(outer), outer_cost=1, cost=1)


class Unbounded(Algorithm):
    kind = "unbounded"
    take = refund = None


class Bounded(Unbounded):
    kind = "bounded"

    def get_max_hits(self, duration, cost):
        return self.amount // cost


@pytest.mark.parametrize(("algorithm", "expected"), [(Unbounded, False), (Bounded, True)])
def test_user_algorithm_proves_unreachability_only_with_declared_bound(algorithm, expected):
    inner = parse_limit("10/minute")
    assert inner.is_unreachable_behind(algorithm("1/hour"), outer_cost=1, cost=1) is expected
