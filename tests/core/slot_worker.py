"""A process that acquires a slot, prints "acquired", and releases the slot when stdin closes."""

import sys

from ratelimit_asgi import Concurrency, Limiter

SLOT_LIMIT = Concurrency(1, queue=2, max_wait=60, lease="1 second")

if __name__ == "__main__":
    store_url, prefix = sys.argv[1:]
    with Limiter(store_url, prefix=prefix, timeout=10).acquire(SLOT_LIMIT, name="slot"):
        print("acquired", flush=True)
        sys.stdin.read()
