"""One limit for the whole app, and a stricter limit on one route.

The sixth search in a minute is refused:

    uvicorn examples.quickstart:app
    curl -i "http://127.0.0.1:8000/search?q=tea"
"""

from fastapi import FastAPI

from ratelimit_asgi import Limiter, RateLimitMiddleware

app = FastAPI()
app.add_middleware(RateLimitMiddleware, limit="100/minute")

limiter = Limiter()


@app.get("/")
async def home():
    """Return a greeting, under the app's limit only."""
    return {"hello": "world"}


@app.get("/search")
@limiter.limit("5/minute")
async def search(q: str = ""):
    """Return the query, under both the app's limit and the route's."""
    return {"query": q}
