"""A back end that answers one question at a time, with a short queue in front of it.

    QUEUE=1 uvicorn examples.gate:app
    curl -Z --parallel-immediate "http://127.0.0.1:8000/ask?question=[1-4]"

With QUEUE=1 two are answered and two refused; with QUEUE=3 all four are answered, in order.
Set REDIS_URL to count in Redis, or in any other store that has a URL.
"""

import asyncio
import os

from fastapi import FastAPI

from ratelimit_asgi import Concurrency, Limiter, keys

CONCURRENCY_LIMIT = Concurrency(1, queue=int(os.getenv("QUEUE", "1")), max_wait=30)

limiter = Limiter(os.getenv("REDIS_URL"))
app = FastAPI()


async def generate_answer(question: str) -> str:
    """Return an answer after one second. Replace this with a call to your back end."""
    await asyncio.sleep(1)
    return f"The answer to {question}"


@app.get("/ask")
@limiter.limit(CONCURRENCY_LIMIT, key=keys.everyone)
async def answer_question(question: str):
    """Answer `question` once the request holds the only slot."""
    return {"answer": await generate_answer(question)}
