"""A login that allows three wrong passwords a minute, and then bans the client.

    uvicorn examples.login:app
    curl -i --json '{"username": "user-a", "password": "wrong"}' http://127.0.0.1:8000/login

Set REDIS_URL to count in Redis, or in any other store that has a URL.
"""

import os
from secrets import compare_digest
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from pydantic import AfterValidator, BaseModel

from ratelimit_asgi import Charge, Limiter, RateLimitMiddleware, Rule, keys

PASSWORDS = {"user-a": "open sesame", "user-b": "swordfish"}
"""Replace this with your database, which should store password hashes."""


class Credentials(BaseModel):
    """The body of a login request."""

    # Normalized for both the key and the lookup, or "User-A" would get a separate counter.
    username: Annotated[str, AfterValidator(lambda name: name.strip().lower())]
    password: str


async def verify_password(credentials: Credentials) -> bool:
    """Return whether `credentials` has its user's password."""
    expected = PASSWORDS.get(credentials.username)
    supplied = credentials.password.encode(errors="replace")
    return expected is not None and compare_digest(expected.encode(), supplied)


async def get_address_and_username(request: Request, credentials: Credentials):
    """Return the key under which failed logins are counted."""
    # With only the username as the key, anyone could lock its owner out.
    return keys.ip(request), credentials.username


limiter = Limiter(os.getenv("REDIS_URL"))
failures = limiter.depends(
    "3/minute",
    key=Depends(get_address_and_username),
    count_if=lambda status: status == 401,
    ban="15 minutes",
    name="login",
)

app = FastAPI()
app.add_middleware(
    RateLimitMiddleware,
    limiter=limiter,
    # Limits password spraying. It has no `count_if`, so a successful login does not reset it.
    rules=[Rule("60/minute", path="/login", key=keys.ip)],
)


@app.post("/login")
async def login(credentials: Credentials, charge: Annotated[Charge, failures]):
    """Respond with 401 to a wrong password. A correct one resets the failure counter."""
    if not await verify_password(credentials):
        raise HTTPException(401, "Wrong username or password.")
    charge.reset()
    return {"welcome": credentials.username}
