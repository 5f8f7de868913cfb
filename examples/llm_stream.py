"""A streaming model behind limits on requests, tokens and open streams.

    uvicorn examples.llm_stream:app
    curl -iN -H "Authorization: Bearer key-a" --json '{"prompt": "Say this back to me"}' \\
        http://127.0.0.1:8000/complete

Set REDIS_URL to count in Redis, or in any other store that has a URL.
"""

import asyncio
import os
from collections.abc import AsyncIterable
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

from ratelimit_asgi import Charge, Concurrency, Limiter, Quota, RateLimitMiddleware, Rule

USERS = {"key-a": "user-a", "key-b": "user-b"}
"""User IDs by API key. Replace this with your database."""
TOKENS = ["10,000/minute", Quota("100,000/day")]


class Question(BaseModel):
    """The body of a completion request."""

    prompt: str
    max_tokens: int = Field(500, ge=1)


def count_tokens(text: str) -> int:
    """Return the number of tokens in `text`, at one per word."""
    return len(text.split())


async def generate_tokens(question: Question) -> AsyncIterable[str]:
    """Yield the words of the prompt. Replace this with a call to your model."""
    for word in question.prompt.split()[: question.max_tokens]:
        await asyncio.sleep(0.05)
        yield f"{word} "


async def authenticate_user(
    bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
) -> str:
    """Return the ID of the user with the `bearer` token, or respond with 401."""
    if bearer.credentials not in USERS:
        raise HTTPException(401, "Unknown API key.")
    return USERS[bearer.credentials]


async def estimate_max_tokens(question: Question) -> int:
    """Return the maximum cost of `question`, which is charged before generation starts."""
    return count_tokens(question.prompt) + question.max_tokens


limiter = Limiter(os.getenv("REDIS_URL"))
limits = limiter.depends(
    Rule("20/minute", key=Depends(authenticate_user), name="requests"),
    Rule(TOKENS, key=Depends(authenticate_user), cost=Depends(estimate_max_tokens), name="tokens"),
    Rule(Concurrency(2), key=Depends(authenticate_user), name="streams"),
)

app = FastAPI()
# Limits by address the requests that fail with 401 or 422 before the route's limits run.
app.add_middleware(RateLimitMiddleware, limiter=limiter, limit="600/minute")


@app.post("/complete", response_class=StreamingResponse)
async def complete(question: Question, charge: Annotated[Charge, limits]) -> AsyncIterable[str]:
    """Stream the completion, then settle the charge to the number of tokens used."""
    token_count = count_tokens(question.prompt)
    try:
        async for token in generate_tokens(question):
            token_count += 1
            yield token
    finally:
        charge.settle(token_count)
