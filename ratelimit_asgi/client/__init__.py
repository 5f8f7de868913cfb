"""Transports for httpx and httpx2 that throttle requests and retry refusals."""

from ratelimit_asgi.client.headers import parse_retry_after
from ratelimit_asgi.client.transports import AsyncPoliteTransport, PoliteTransport

__all__ = ["AsyncPoliteTransport", "PoliteTransport", "parse_retry_after"]
