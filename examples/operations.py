"""An app with a dashboard behind a password, Prometheus metrics and a shadow rule.

    OPS_PASSWORD=choose-one uvicorn examples.operations:app --workers 2

Call /search a few times, then open /dashboard/ as the user "ops", and /metrics.
Set REDIS_URL to count on Redis.
"""

import os
import secrets

from fastapi import FastAPI, HTTPException, Request
from fastapi.security import HTTPBasic

from ratelimit_asgi import Limiter, RateLimitMiddleware, Rule
from ratelimit_asgi.dashboard import Dashboard
from ratelimit_asgi.prometheus import instrument

PASSWORD = os.environ["OPS_PASSWORD"]

app = FastAPI()
limiter = Limiter(os.getenv("REDIS_URL"))
app.add_middleware(
    RateLimitMiddleware,
    limiter=limiter,
    rules=[
        Rule("10/minute", path="/search", name="search"),
        Rule("5/minute", path="/search", name="search-stricter", shadow=True),
    ],
    exempt=["/dashboard/*", "/metrics"],
)


async def is_operator(request: Request) -> bool:
    """Return true if `request` has the operator's credentials; otherwise respond with 401."""
    credentials = await HTTPBasic()(request)
    if credentials and secrets.compare_digest(
        f"{credentials.username}:{credentials.password}".encode(), f"ops:{PASSWORD}".encode()
    ):
        return True
    # Returning `False` would send a 403. A 401 makes the browser prompt for credentials again.
    raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})


app.mount("/dashboard", Dashboard(limiter, authorize=is_operator))
app.add_route("/metrics", instrument(limiter))


@app.get("/search")
async def search(q: str = "") -> dict[str, str]:
    """Return the query, under one enforced rule and one shadow rule."""
    return {"query": q}
