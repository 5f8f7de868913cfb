"""For users' own tests: a clock to move by hand, empty counts, and a check of a store."""

from .clock import ManualClock, isolated
from .conformance import check_store

__all__ = ["ManualClock", "check_store", "isolated"]
