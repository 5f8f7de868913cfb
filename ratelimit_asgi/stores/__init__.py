"""Storage for counters. A store supplies time, atomicity and expiry, and knows no algorithm."""

from ratelimit_asgi.errors import StoreError

from .base import Store
from .memory import MemoryStore
from .records import Records, run_pass
from .redis import RedisStore
from .shared import SharedStore
from .steps import Step

__all__ = [
    "MemoryStore",
    "Records",
    "RedisStore",
    "SharedStore",
    "Step",
    "Store",
    "StoreError",
    "run_pass",
]
