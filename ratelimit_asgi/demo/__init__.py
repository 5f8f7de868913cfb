"""A server whose routes and page demonstrate each kind of limit."""

from ratelimit_asgi.demo.server import serve

__all__ = ["serve"]
