"""Random amounts, limits, costs and intervals over the entire supported range."""

from ratelimit_asgi import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Quota,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
)
from ratelimit_asgi.algorithms import RollingWindow
from ratelimit_asgi.algorithms.rates import MAX_AMOUNT, MAX_PERIOD, MILLISECOND

RATE_ALGORITHMS = [
    RollingWindow,
    SlidingLog,
    SlidingWindow,
    FixedWindow,
    TokenBucket,
    LeakyBucket,
    Quota,
]


def draw_log_uniform(rng, maximum):
    """Return an integer from 1 to `maximum`, log-uniformly but with extra weight on both bounds."""
    return rng.choice([1, maximum, *[round(maximum ** rng.random())] * 6])


def create_limit_factory(rng, algorithm):
    """Return a function that draws limits with one identity but different amounts."""
    period_ms = draw_log_uniform(rng, MAX_PERIOD // MILLISECOND)
    unit = rng.choice(["day", "week", "month"])
    zone = rng.choice(["UTC", "Europe/Amsterdam", "Australia/Lord_Howe", "America/Santiago"])

    def draw_limit():
        amount = draw_log_uniform(rng, rng.choice([10, 300, MAX_AMOUNT]))
        if algorithm is Concurrency:
            lease = f"{max(period_ms, 100)}ms"
            return Concurrency(rng.randint(0, 3), rng.randint(0, 4), lease=lease)
        if algorithm is Quota:
            return Quota(f"{amount}/{unit}", zone)
        if algorithm in (TokenBucket, LeakyBucket) and rng.random() < 0.5:
            burst_or_queue = draw_log_uniform(rng, rng.choice([10, MAX_AMOUNT]))
            return algorithm(f"{amount}/{period_ms}ms", burst_or_queue)
        return algorithm(f"{amount if rng.random() < 0.97 else 0}/{period_ms}ms")

    return draw_limit


def draw_cost(rng, limit):
    """Return a cost from 1 to one above the capacity of `limit`."""
    maximums = limit.capacity // 5 + 1, limit.capacity + 1
    return rng.choice([1, 1, *(draw_log_uniform(rng, maximum) for maximum in maximums)])


def draw_interval(rng, limit):
    """Return the microseconds between two hits, from 0 to the period of `limit`."""
    maximum = rng.choice([0, 0, 2, limit.period // 100, limit.period // 7, limit.period])
    return rng.choice([rng.randint(0, maximum)] * 5 + [maximum])
