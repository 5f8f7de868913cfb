"""Tracks one host's remaining capacity from its response headers.

This module reads no clock, and neither sleeps nor locks. Times are in seconds on the caller's
monotonic clock.
"""

import math
from collections import OrderedDict, deque

from ratelimit_asgi.client.headers import Capacity

INITIAL_CAPACITY = 32  # concurrent requests to a host that has not responded yet

_MAX_RESPONSE_TIME_COUNT = 2000
_WINDOW_MARGIN = 1.01  # a server may round its log's timestamps to 1% of the period

type Attempt = tuple[int, float]
"""One transmission of a request: its sequence number on the host, and its send time."""


class CapacityTracker:
    """Keeps the number of requests in flight within the capacity that the host last reported.

    It never blocks requests for a reset that is more than `max_wait` seconds away.
    """

    def __init__(self, max_wait: float) -> None:
        self.sent_count = 0
        self._max_wait = max_wait
        self._in_flight: OrderedDict[Attempt, None] = OrderedDict()
        self._remaining = INITIAL_CAPACITY
        self._peak_capacity = 0
        self._window = 1.0  # seconds for which a request counts against the limit
        self._sent_count_at_update = 0
        self._refill_at = self._reported_refill_at = self._earliest_refill_at = -math.inf
        self._response_times: deque[float] = deque(maxlen=_MAX_RESPONSE_TIME_COUNT)
        self._has_waited = False
        self._estimate_failed = False

    @property
    def blocked_until(self) -> float:
        """The time at which exhausted capacity refills, or `-inf` if some remains."""
        return -math.inf if self._remaining else self._refill_at

    def get_next_send_time(self, now: float) -> float:
        """Return the earliest time at which another request fits. It may be in the past."""
        # After a refill, one probe request is sent to learn the new capacity.
        while len(self._in_flight) >= (self._remaining or 1):
            _, sent_at = next(iter(self._in_flight))
            expires_at = sent_at + min(self._window * _WINDOW_MARGIN, self._max_wait)
            if now < expires_at:
                return max(expires_at, self.blocked_until)
            self._in_flight.popitem(last=False)
        return self.blocked_until

    def start_attempt(self, now: float) -> Attempt:
        """Count a request as in flight until `finish_attempt`."""
        self.sent_count += 1
        self._has_waited |= not self._remaining
        attempt = self.sent_count, now
        self._in_flight[attempt] = None
        return attempt

    def finish_attempt(self, attempt: Attempt) -> None:
        """Stop counting `attempt` as in flight. This is idempotent."""
        self._in_flight.pop(attempt, None)

    def record_admission(self, attempt: Attempt, now: float, capacity: Capacity | None) -> None:
        """Update the estimate from an admitted `attempt`. `capacity` is `None` if unreported."""
        sequence_number, sent_at = attempt
        if capacity is None:
            if now >= self._refill_at and self._remaining <= 2 * len(self._in_flight) + 1:
                self._remaining += 1  # slow start: the capacity doubles with each round trip
            return
        self._response_times.append(now)
        self._peak_capacity = max(self._peak_capacity, capacity.remaining + 1)
        self._window = capacity.period or max(self._window, capacity.reset_after)
        if now - sent_at > self._window:
            # The headers describe an expired window, so only the limit's size is still valid.
            if now >= self._refill_at:
                self._remaining = min(self._peak_capacity, capacity.quota or self._peak_capacity)
        # Responses arrive out of order. Trust a higher value only from a request that was sent
        # after the last update.
        elif capacity.remaining <= self._remaining or sequence_number > self._sent_count_at_update:
            # For a reset beyond `max_wait`, send anyway so that the caller gets the refusal.
            delay = capacity.reset_after if capacity.reset_after <= self._max_wait else 0
            self._update_capacity(capacity.remaining, sent_at + max(delay - 1, 0), now + delay)
        if not self._remaining and capacity.quota and capacity.period:
            self._refill_at = self._estimate_refill_time(capacity, now)

    def record_refusal(self, attempt: Attempt, now: float, capacity: Capacity | None) -> None:
        """Update the estimate from a refused `attempt`. `capacity` is `None` if unreported."""
        _, sent_at = attempt
        self._estimate_failed |= self._refill_at <= sent_at < self._reported_refill_at
        if capacity is not None:
            # The host's pause sets the delay, because `Retry-After` overrides the reset time.
            self._update_capacity(0, now, now)
        elif self._remaining > 1:
            self._remaining -= 1

    def _update_capacity(
        self, remaining: int, earliest_refill_at: float, reported_refill_at: float
    ) -> None:
        self._remaining = remaining
        self._sent_count_at_update = self.sent_count
        self._earliest_refill_at = earliest_refill_at
        self._refill_at = self._reported_refill_at = reported_refill_at

    def _estimate_refill_time(self, capacity: Capacity, now: float) -> float:
        """Return the estimated refill time, within the last second before the reported one.

        Headers round up to whole seconds, which would waste much of a per-second limit.
        """
        estimate = -math.inf
        if min(self._peak_capacity, len(self._response_times)) >= capacity.quota:
            # If this client's requests fill the window, it refills when the oldest expires.
            estimate = self._response_times[-capacity.quota] + capacity.period * _WINDOW_MARGIN
        if estimate <= self._earliest_refill_at and self._has_waited:
            # They do not, even after a wait: assume a bucket or a weighted window, which
            # refills at a constant rate.
            estimate = now + capacity.period / capacity.quota
        if self._estimate_failed or estimate <= self._earliest_refill_at:
            return self._reported_refill_at
        return min(estimate, self._reported_refill_at)
