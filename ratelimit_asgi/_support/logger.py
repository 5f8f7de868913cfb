"""The package's logger."""

import logging

logger = logging.getLogger("ratelimit_asgi")
