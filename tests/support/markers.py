"""Markers that select the stores, integrations and algorithms on which a test runs.

Without a marker, `store` is the memory store and `integration` is each of `BASIC_INTEGRATIONS`.
A store or integration marker on a test overrides the one in its module's `pytestmark`.
"""

import pytest

from ratelimit_asgi import FixedWindow, SlidingLog, SlidingWindow, TokenBucket
from tests.support.integrations import ALL_INTEGRATIONS

_REAL_STORES = "memory", "redis", "shared"

on_stores = pytest.mark.stores
on_real_stores = on_stores(*_REAL_STORES)
on_all_stores = on_stores("memory", "shared", "fakeredis", "redis")

on_integrations = pytest.mark.integrations
on_all_integrations = on_integrations(*ALL_INTEGRATIONS)
on_fastapi_integrations = on_integrations(
    "dependency", "dependency+middleware", "decorator", "decorator+middleware"
)
# Without a middleware, a dependency has no access to the response.
on_response_aware_integrations = on_integrations(
    *[name for name in ALL_INTEGRATIONS if name != "dependency"]
)

# Each integration runs on one store: 7 cases instead of 21. A store marker has no effect.
on_integration_store_pairs = on_all_integrations.with_args(paired_stores=_REAL_STORES)
on_response_aware_store_pairs = on_response_aware_integrations.with_args(paired_stores=_REAL_STORES)

# `str` leaves the limit as text, which selects the default algorithm.
ALGORITHMS = [str, FixedWindow, SlidingWindow, SlidingLog, TokenBucket]
on_all_algorithms = pytest.mark.parametrize("algorithm", ALGORITHMS)

# Covers every algorithm and every store in 5 cases instead of 20.
on_algorithm_store_pairs = pytest.mark.parametrize(
    ("algorithm", "store"),
    list(zip(ALGORITHMS, ["redis", "fakeredis", "shared", "memory", "redis"], strict=True)),
    indirect=["store"],
)
