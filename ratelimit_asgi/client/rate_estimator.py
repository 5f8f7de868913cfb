"""Estimates when one host will admit the next request, from its previous responses.

This module reads no clock, and neither sleeps nor locks. Times are in seconds on the caller's
monotonic clock.
"""

import math

from ratelimit_asgi.client.adaptive_delay import AdaptiveDelay
from ratelimit_asgi.client.capacity_tracker import Attempt, CapacityTracker
from ratelimit_asgi.client.headers import Capacity


class RateEstimator:
    """Combines three delays: the pause after a refusal, reported capacity and `AdaptiveDelay`.

    Reported capacity is not awaited for more than `max_wait` seconds. A `capacity` argument is
    `None` if the response's headers report none.
    """

    def __init__(self, max_wait: float) -> None:
        self._tracker = CapacityTracker(max_wait)
        self._adaptive_delay = AdaptiveDelay()
        self._last_sent_at = self._paused_until = -math.inf
        self._sent_count_at_pause = 0

    @property
    def blocked_until(self) -> float:
        """The time until which the server has asked the client to send nothing."""
        return max(self._paused_until, self._tracker.blocked_until)

    def get_delay(self, now: float) -> float:
        """Return the seconds until a request may be sent, or 0. A response can change it."""
        interval_end = self._last_sent_at + self._adaptive_delay.interval
        next_send_time = self._tracker.get_next_send_time(now)
        return max(self._paused_until, next_send_time, interval_end, now) - now

    def start_attempt(self, now: float) -> Attempt:
        """Count a request as in flight. Pass the result to one of the `record_` methods."""
        self._last_sent_at = now
        return self._tracker.start_attempt(now)

    def record_failure(self, attempt: Attempt) -> None:
        """Finish an `attempt` that failed or was cancelled, without changing the estimate."""
        self._tracker.finish_attempt(attempt)

    def record_admission(self, attempt: Attempt, now: float, capacity: Capacity | None) -> None:
        """Finish an `attempt` whose response was not a refusal."""
        self._tracker.finish_attempt(attempt)
        self._tracker.record_admission(attempt, now, capacity)
        sequence_number, _ = attempt
        if sequence_number > self._sent_count_at_pause:
            self._adaptive_delay.record_admission(now)

    def record_refusal(
        self, attempt: Attempt, now: float, pause: float, capacity: Capacity | None
    ) -> None:
        """Finish a refused `attempt`, and block all requests for `pause` seconds."""
        self._tracker.finish_attempt(attempt)
        self._tracker.record_refusal(attempt, now, capacity)
        self._paused_until = max(self._paused_until, now + pause)
        self._sent_count_at_pause = self._tracker.sent_count
        if pause and (capacity is None or capacity.remaining):
            self._adaptive_delay.record_refusal(now, pause)
