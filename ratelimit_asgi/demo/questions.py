"""One question-answering endpoint under three per-user limits."""

from difflib import get_close_matches

from fastapi import APIRouter, HTTPException, Request

from ratelimit_asgi import Limiter, Quota

ANSWERS = frozendict(
    {
        "what does a 429 mean?": "You sent too many requests. The request itself is valid.",
        "how long should i wait?": "As long as the Retry-After header says, and no less.",
        "does a refused request count?": "No. Only admitted requests count toward your limit.",
        "do i need redis?": "Only when several hosts have to share their counters.",
    }
)
DEFAULT_ANSWER = "I know only a few things about rate limits. That still counted as a question."


def find_answer(question: str) -> dict[str, str]:
    """Return a response body with the answer to the closest known question."""
    matches = get_close_matches(question[:200].lower(), ANSWERS, n=1)
    return {"answer": ANSWERS[matches[0]] if matches else DEFAULT_ANSWER}


def create_question_router(limiter: Limiter) -> APIRouter:
    """Return the router for `/api/ask` and its two variants."""
    router = APIRouter(prefix="/api/ask")

    # The default key is the authenticated user, or else the client address.
    @router.get("")
    @limiter.limit("3/10s", name="ask")
    async def ask(question: str = "") -> dict[str, str]:
        return find_answer(question)

    @router.get("/daily")
    @limiter.limit(Quota("3/day"), name="ask-daily")
    async def ask_daily(question: str = "") -> dict[str, str]:
        return find_answer(question)

    @router.get("/terse")
    async def ask_terse(request: Request, question: str = "") -> dict[str, str]:
        """Refuse without `Retry-After` or any limit header, as some servers do."""
        user = request.user.display_name or limiter.address(request)
        if not (await limiter.hit("3/5s", key=user, name="ask-terse")).allowed:
            raise HTTPException(429)
        return find_answer(question)

    return router
