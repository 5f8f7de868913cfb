"""App-building helpers that work on both FastAPI and Starlette."""

from functools import wraps


def add_route(app, path, endpoint, **options):
    """Add `endpoint` to `app` as the framework's own type of route."""
    getattr(app, "add_api_route", app.add_route)(path, endpoint, **options)


def wrap_in_closure(app):
    """Return a middleware that has no attribute which leads to `app`."""

    async def call_app(scope, receive, send):
        await app(scope, receive, send)

    return call_app


def wrap_function(function):
    """Decorate the async `function` as another library would, without changing its result."""

    @wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper
