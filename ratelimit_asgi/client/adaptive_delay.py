"""Probes for a rate limit that the response headers do not report."""

import math

_MIN_INTERVAL = 0.0005  # seconds
_MAX_INITIAL_INTERVAL = 0.05  # seconds
_DECAY_PER_ADMISSION = 0.01
_DECAY_PER_SECOND = 0.2


class AdaptiveDelay:
    """A minimum `interval` between requests, in seconds, that refusals double and admissions decay.

    `now` is in seconds on the caller's monotonic clock.
    """

    def __init__(self) -> None:
        self.interval = 0.0
        self._last_decay_at = -math.inf
        self._admissions_since_refusal = 0

    def record_admission(self, now: float) -> None:
        """Decay the interval, by more if a longer time has elapsed since the last decay."""
        self._admissions_since_refusal += 1
        if self.interval:
            elapsed = max(now - self._last_decay_at, 0.0)
            self._last_decay_at = now
            self.interval /= 1 + _DECAY_PER_ADMISSION + _DECAY_PER_SECOND * elapsed
            if self.interval < _MIN_INTERVAL:
                self.interval = 0.0

    def record_refusal(self, now: float, pause: float) -> None:
        """Double the interval, up to the `pause` in seconds that follows the refusal."""
        # Consecutive refusals count once, because exponential backoff already handles them.
        if self._admissions_since_refusal or not self.interval:
            initial = min(pause / (self._admissions_since_refusal or 1), _MAX_INITIAL_INTERVAL)
            self.interval = min(max(2 * self.interval, initial, 4 * _MIN_INTERVAL), pause)
        self._admissions_since_refusal = 0
        self._last_decay_at = now + pause
