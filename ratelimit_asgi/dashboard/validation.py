"""Validates the origin, body and parameters of a request to the dashboard's API."""

import json
import re

from starlette.exceptions import HTTPException
from starlette.requests import Request

from .recorder import HISTORY_MINUTES

_MAX_BODY_BYTES = 16_384


def require_same_origin(request: Request) -> None:
    """Raise a 403 for a cross-origin `request`, which may carry the operator's cookies."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        is_same_origin = site in {"same-origin", "none"}
    else:
        # Browsers omit Sec-Fetch-Site over plain HTTP.
        is_same_origin = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not is_same_origin:
        raise HTTPException(
            403,
            "Cross-origin requests are forbidden. "
            "Behind a proxy, use HTTPS or forward the Host header.",
        )


def read_minute_count(request: Request) -> int:
    """Return the query parameter `minutes`, or raise a 400 if it is out of range."""
    text = request.query_params.get("minutes", str(HISTORY_MINUTES))
    if not (re.fullmatch("[0-9]{1,2}", text) and 0 < int(text) <= HISTORY_MINUTES):
        raise HTTPException(400, f"minutes must be an integer from 1 to {HISTORY_MINUTES}.")
    return int(text)


async def read_fields(request: Request) -> dict[str, str]:
    """Return the body of `request`, a JSON object of strings, or raise a 400, 413 or 415."""
    # An HTML form cannot send this type, which protects browsers that omit the Origin header.
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "Content-Type must be application/json.")
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"The body must be at most {_MAX_BODY_BYTES} bytes.")
    try:
        fields = json.loads(body)
    except ValueError, RecursionError:
        fields = None
    if not (isinstance(fields, dict) and all(isinstance(value, str) for value in fields.values())):
        raise HTTPException(
            400, 'The body must be a JSON object of strings, such as {"client": "192.0.2.1"}.'
        )
    return fields
