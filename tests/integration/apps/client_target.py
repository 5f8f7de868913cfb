"""The server for the client transport's tests. Each path has a separate limit."""

from starlette.responses import PlainTextResponse

from ratelimit_asgi import Limiter, Quota, RateLimitMiddleware, Rule, keys

app = RateLimitMiddleware(
    PlainTextResponse("ok"),
    limiter=Limiter("memory://", key=keys.header("X-API-Key")),
    rules=[
        Rule("2/2s", path="/2"),
        Rule("100/2s", path="/100"),
        Rule("200/second", path="/200"),
        Rule(Quota("1/day"), path="/quota"),
    ],
)
