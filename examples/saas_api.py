"""An API with plans: a rate and a monthly quota for each account, and a rate for everyone else.

    uvicorn examples.saas_api:app
    curl -i -H "X-API-Key: key-a" http://127.0.0.1:8000/reports
    curl -H "X-API-Key: key-a" http://127.0.0.1:8000/usage
    curl -X PUT -H "X-API-Key: key-a" http://127.0.0.1:8000/plan/pro

Set REDIS_URL to count in Redis, or in any other store that has a URL.
"""

import os
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import APIKeyHeader

from ratelimit_asgi import Limiter, Quota, RateLimitMiddleware

ANONYMOUS_LIMIT = "60/minute"
PLANS = {
    "free": ["100/minute", Quota("1,000/month")],
    "pro": ["1,000/minute", Quota("100,000/month")],
}


@dataclass
class Account:
    """A customer. `plan` is a key of `PLANS`."""

    id: int
    plan: str


ACCOUNTS = {"key-a": Account(1, "free"), "key-b": Account(2, "pro")}
"""Accounts by API key. Replace this with your database."""

ApiKey = Annotated[str | None, Depends(APIKeyHeader(name="X-API-Key", auto_error=False))]


async def find_account(key: ApiKey) -> Account | None:
    """Return the account with the API `key`, or `None` if the key is absent or unknown."""
    # A 401 raised here would precede the limit, so invalid keys would not be counted.
    return ACCOUNTS.get(key)


OptionalAccount = Annotated[Account | None, Depends(find_account)]


async def get_plan_limits(account: OptionalAccount):
    """Return the limits of `account`'s plan, or the anonymous limit."""
    return PLANS[account.plan] if account else ANONYMOUS_LIMIT


async def get_account_id(account: OptionalAccount):
    """Return the key under which `account` is counted."""
    return account.id if account else None  # `None` selects the address as the key.


async def require_account(account: OptionalAccount) -> Account:
    """Return `account`, or respond with 401 if there is none."""
    if account is None:
        raise HTTPException(401, "Unknown API key.")
    return account


AuthenticatedAccount = Annotated[Account, Depends(require_account)]

limiter = Limiter(os.getenv("REDIS_URL"))
by_plan = limiter.depends(Depends(get_plan_limits), key=Depends(get_account_id), name="api")
# An account with an exhausted quota must still be able to read its usage and to upgrade.
outside_plan = limiter.depends("60/minute", key=Depends(get_account_id), name="account")

app = FastAPI()
app.add_middleware(RateLimitMiddleware, limiter=limiter)


@app.get("/reports", dependencies=[by_plan])
async def list_reports(key: ApiKey, account: OptionalAccount):
    """Return the reports that the caller may read. An unknown API key gets a 401."""
    if key:
        await require_account(account)
    return {"reports": ["public", "private"] if account else ["public"]}


@app.get("/usage", dependencies=[outside_plan])
async def get_usage(account: AuthenticatedAccount):
    """Return the account's usage under each limit of its plan, without charging them."""
    decision = await limiter.peek(PLANS[account.plan], key=account.id, name="api")
    return {"plan": account.plan} | {
        period: {"limit": part.limit, "remaining": part.remaining, "resetAfter": part.reset_after}
        for period, part in zip(["minute", "month"], decision.parts, strict=True)
    }


@app.put("/plan/{plan}", dependencies=[outside_plan])
async def change_plan(plan: Literal["free", "pro"], account: AuthenticatedAccount):
    """Move the account to `plan`, from its next request."""
    account.plan = plan
    return {"plan": plan}
