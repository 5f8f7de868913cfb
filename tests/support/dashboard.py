"""An app with a dashboard, and a client for both."""

from fastapi import FastAPI

from ratelimit_asgi import RateLimitMiddleware
from ratelimit_asgi.dashboard import Dashboard
from tests.support.asgi import PEER, create_httpx_client


def build_dashboard_app(limiter, *rules, authorize=lambda request: True, prefix="/ops"):
    """Return an app with `rules` in its middleware, a route at `/` and a dashboard at `prefix`."""
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=limiter, rules=rules, exempt=f"{prefix}/*")
    app.mount(prefix, Dashboard(limiter, authorize=authorize))
    app.get("/")(respond_ok)
    return app


async def respond_ok():
    """Return "ok". For use as a FastAPI endpoint."""
    return "ok"


class DashboardClient:
    """Sends requests to the routes of `app`, and to its dashboard's API at `/ops`."""

    def __init__(self, app):
        self.app = app

    async def request(self, method, path, address=PEER, **options):
        """Send one request from `address`, and return the httpx response."""
        async with create_httpx_client(self.app, address, base_url="http://app") as client:
            return await client.request(method, path, **options)

    async def get_statuses(self, request_count=1, address=PEER, path="/", **options):
        """Request `path` from `address` `request_count` times, and return the statuses."""
        async with create_httpx_client(self.app, address, base_url="http://app") as client:
            return [(await client.get(path, **options)).status_code for _ in range(request_count)]

    async def get_statistics(self, minutes=60):
        """Return the dashboard's statistics for the last `minutes`."""
        response = await self.request("GET", f"/ops/api/statistics?minutes={minutes}")
        return response.raise_for_status().json()

    async def post(self, action, **fields):
        """Post `fields` as JSON to the dashboard's `action`, and return the decoded response."""
        response = await self.request("POST", f"/ops/api/{action}", json=fields)
        return response.raise_for_status().json()
