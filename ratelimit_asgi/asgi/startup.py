"""Stops a server whose middleware has an invalid option.

Starlette builds its middleware during the lifespan call. Servers treat an exception there as a
lack of lifespan support, hide it, and go on to answer every request with a 500.
"""

import asyncio
from inspect import isfunction

from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Send

from ratelimit_asgi.errors import ConfigError

from .routes import iterate_wrapped_apps


def may_be_building_stack(app: ASGIApp) -> bool:
    """Return whether Starlette may be building the middleware around `app` within a server call.

    It is not if no event loop is running, or if `app` is evidently a complete application.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    *_, innermost = iterate_wrapped_apps(app)
    wraps_nothing = isfunction(innermost) and innermost.__closure__ is None
    return not (wraps_nothing or isinstance(innermost, Starlette))


async def fail_startup(error: ConfigError, receive: Receive, send: Send) -> None:
    """Respond to the lifespan's startup message with `error`, which makes the server exit."""
    await receive()
    message = f"ConfigError in RateLimitMiddleware: {error}"
    await send({"type": "lifespan.startup.failed", "message": message})
