"""One FastAPI route, limited through each integration."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

from fastapi import FastAPI

from ratelimit_asgi import Limiter, RateLimitMiddleware, Rule

UNREACHABLE_AMOUNT = 1_000_000
RATE = f"{UNREACHABLE_AMOUNT}/minute"
PATH = "/items/{item_id}"


def build_app(
    app: FastAPI | None = None,
    decorator: Callable[[Any], Any] = lambda endpoint: endpoint,
    **options: Any,
) -> FastAPI:
    """Add the route, with `decorator` and the route `options`, to `app` (`None` for a new app)."""
    app = app or FastAPI()

    @app.get(PATH, **options)
    @decorator
    async def item(item_id: int) -> dict[str, int]:
        return {"id": item_id}

    return app


def create_limiter(store: Any, **options: Any) -> Limiter:
    """Return a limiter with a unique prefix on `store` (`None` for a memory store)."""
    store = "memory://" if store is None else store
    # An outage must fail the run, or the fallback store would be timed instead.
    return Limiter(store, prefix=uuid4().hex[:9], on_outage="refuse", **options)


def build_middleware_app(limiter: Limiter, *rules: Rule) -> FastAPI:
    """Return an app that enforces `rules` in the middleware."""
    app = build_app()
    app.add_middleware(RateLimitMiddleware, limiter=limiter, rules=rules)
    return app


def build_decorator_app(limiter: Limiter, *rules: Rule) -> FastAPI:
    """Return an app that enforces `rules` in a decorator."""
    return build_app(decorator=limiter.limit(rules))


def build_dependency_app(limiter: Limiter, *rules: Rule) -> FastAPI:
    """Return an app that enforces `rules` in a dependency."""
    return build_app(dependencies=[limiter.depends(rules)])


INTEGRATIONS = {
    "middleware": build_middleware_app,
    "decorator": build_decorator_app,
    "dependency": build_dependency_app,
}
