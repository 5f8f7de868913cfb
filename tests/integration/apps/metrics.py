"""The app that the workers under load serve."""

import os

from fastapi import FastAPI

from ratelimit_asgi import Limiter, RateLimitMiddleware
from ratelimit_asgi.dashboard import Dashboard
from ratelimit_asgi.prometheus import instrument

app = FastAPI()
limiter = Limiter(os.environ["STORE"], trusted_proxies="127.0.0.1", timeout=10)
app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="50/hour", exempt="/ops/*")
app.add_route("/ops/metrics", instrument(limiter))
app.get("/ops/worker")(lambda: os.getpid())
app.mount("/ops", Dashboard(limiter, authorize=lambda request: True))


@app.get("/")
@limiter.limit("20/hour")
async def root():
    return "ok"
