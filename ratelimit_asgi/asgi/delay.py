"""Delays an admitted request in its queues, and cancels it if the client disconnects."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Receive

from ratelimit_asgi._support.background import run_shielded
from ratelimit_asgi._support.introspection import wrap_receive
from ratelimit_asgi.core.reservation import Reservation

from .context import RequestContext
from .receive_buffer import ReceiveBuffer

CLIENT_DISCONNECTED = 499

type RequestInput = Receive | HTTPConnection
"""Where a request's messages are read: a middleware's `receive`, or a route's connection."""


async def delay_request(
    reservation: Reservation, context: RequestContext, request_input: RequestInput
) -> None:
    """Wait for `reservation`. If the client disconnects first, cancel it and raise a 499."""
    wait_task = asyncio.create_task(reservation.wait(), eager_start=True)
    tasks = [wait_task]

    def watch_for_disconnect(receive: Receive) -> Receive:
        buffer = ReceiveBuffer(receive)
        tasks.append(asyncio.create_task(buffer.wait_for_disconnect()))
        return buffer.replay

    if isinstance(request_input, HTTPConnection):
        wrap_receive(request_input, watch_for_disconnect)
    else:
        context.receive = watch_for_disconnect(context.receive or request_input)
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
        if done != {wait_task}:
            raise HTTPException(CLIENT_DISCONNECTED, "The client disconnected.")
    except BaseException:
        wait_task.cancel()
        await run_shielded(reservation.cancel())
        raise
    finally:
        for task in tasks:
            task.cancel()
