"""The demo's app: its routes, its page and its dashboard."""

import os
from ipaddress import ip_address
from pathlib import Path

from fastapi import FastAPI
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from ratelimit_asgi import Limiter
from ratelimit_asgi.dashboard import Dashboard
from ratelimit_asgi.demo.experiments import create_experiment_router
from ratelimit_asgi.demo.questions import create_question_router
from ratelimit_asgi.demo.server import STORE_ENV_VARIABLE

STATIC_DIRECTORY = Path(__file__).parent / "static"
THEME_PATH = Path(__file__).parent.parent / "theme.css"


class HeaderAuthBackend(AuthenticationBackend):
    """Trusts the `X-User` header. A real app verifies a session or a token here."""

    async def authenticate(self, conn: HTTPConnection) -> tuple[AuthCredentials, SimpleUser] | None:
        """Return the user that the header names, or `None` if it is missing or empty."""
        name = conn.headers.get("X-User")
        return (AuthCredentials(), SimpleUser(name)) if name else None


def is_private_client(conn: HTTPConnection) -> bool:
    """Return whether the client has a loopback or private address.

    This replaces the dashboard's login. In a container, the host has a private address.
    """
    try:
        return ip_address(conn.client.host if conn.client else "").is_private
    except ValueError:
        return False


def create_app(limiter: Limiter) -> FastAPI:
    """Return the demo app, with its limits counted by `limiter`."""
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="ratelimit-asgi demo", docs_url=None, redoc_url=None)
    app.add_middleware(AuthenticationMiddleware, backend=HeaderAuthBackend())

    @app.get("/api/ping")
    @limiter.limit("5/10s")
    async def ping() -> dict[str, str]:
        return {"message": "pong"}

    app.include_router(create_question_router(limiter))
    app.include_router(create_experiment_router(limiter))
    limiter.document(app)

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/theme.css", include_in_schema=False)
    async def get_theme() -> FileResponse:
        return FileResponse(THEME_PATH)

    app.mount("/dashboard", Dashboard(limiter, authorize=is_private_client))
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    return app


def create_app_from_environment() -> FastAPI:
    """Return one worker's app, using the store URL that `serve` put in the environment."""
    # A separate prefix keeps the dashboard away from a real app's counters in the same store.
    return create_app(Limiter(os.getenv(STORE_ENV_VARIABLE), prefix="ratelimit-demo"))
