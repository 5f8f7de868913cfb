"""A chat room with limits on handshakes, open sockets and messages.

    uvicorn examples.chat:app
    python -m websockets ws://127.0.0.1:8000/chat

Both need `pip install websockets`. Set REDIS_URL to count in Redis, or in any other store that
has a URL.
"""

import os
from contextlib import suppress

from fastapi import FastAPI, WebSocket, WebSocketDisconnect

from ratelimit_asgi import Concurrency, Limiter, TokenBucket, keys

MESSAGE_LIMIT = TokenBucket("1/second", burst=5)

limiter = Limiter(os.getenv("REDIS_URL"))
app = FastAPI()
open_sockets: set[WebSocket] = set()


@app.websocket("/chat")
@limiter.limit(["10/minute", Concurrency(3)])
async def chat(socket: WebSocket):
    """Broadcast each admitted message, and report each refusal to its sender."""
    await socket.accept()
    open_sockets.add(socket)
    try:
        while (message := await socket.receive())["type"] == "websocket.receive":
            # The key is the client, so that all its sockets share one counter.
            decision = await limiter.hit(
                MESSAGE_LIMIT, key=keys.user_or_ip(socket), name="messages"
            )
            if decision.allowed:
                await broadcast_message(open_sockets, {"text": message.get("text")})
            else:
                await broadcast_message(
                    {socket}, {"error": decision.type, "retryAfter": decision.retry_after}
                )
    finally:
        open_sockets.remove(socket)


async def broadcast_message(sockets: set[WebSocket], message: dict) -> None:
    """Send `message` to each of `sockets` that is still open."""
    for socket in sockets.copy():
        with suppress(WebSocketDisconnect, RuntimeError):  # The socket has just closed.
            await socket.send_json(message)
