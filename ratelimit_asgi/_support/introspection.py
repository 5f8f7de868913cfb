"""Every use of a stack frame, or of a name that a library or server does not promise to keep.

Each docstring states what breaks if its private name disappears. `tests/test_introspection.py`
fails in that case.
"""

import asyncio
import multiprocessing
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack
from functools import cache
from types import FrameType, TracebackType

import anyio
from starlette.types import Receive
lazy from fastapi.dependencies import utils as fastapi_dependencies

type ExitCallback = Callable[
    [type[BaseException] | None, BaseException | None, TracebackType | None], Awaitable[None]
]

ROUTE_EXIT_STACK_KEY = "fastapi_inner_astack"
"""The scope key of the `AsyncExitStack` that FastAPI closes after a route's response."""


def get_server_run_token() -> bytes | None:
    """Return a value that this process shares with its sibling workers, or `None` if it has none.

    If a server renames the functions that start its workers, each worker counts separately.
    """
    has_parent = multiprocessing.parent_process() is not None
    for frame in _iterate_frames(sys._current_frames().get(threading.main_thread().ident or 0)):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if (module, function) == ("gunicorn.arbiter", "spawn_worker"):
            arbiter = frame.f_locals.get("self")
            config = getattr(arbiter, "cfg", None)
            if getattr(config, "reload", False) and getattr(config, "workers", 1) == 1:
                return None
            # Forked workers inherit the master's object addresses and its random hash seed.
            return f"{id(arbiter)}:{hash(module)}".encode()
        if (module, function) == ("uvicorn._subprocess", "subprocess_started"):
            is_worker = getattr(frame.f_locals.get("config"), "workers", 1) > 1
        else:
            is_worker = module == "granian.server.mp" or (
                module.startswith("hypercorn.") and function.endswith("_worker")
            )
        if is_worker and has_parent:
            return bytes(multiprocessing.current_process().authkey)
    return None


def get_caller_location(excluded_file: str) -> str:
    """Return `file:function` of the nearest caller outside `excluded_file`."""
    codes = (frame.f_code for frame in _iterate_frames(sys._getframe(1)))
    code = next(code for code in codes if code.co_filename != excluded_file)
    return f"{code.co_filename}:{code.co_qualname}"


def iterate_caller_namespaces(excluded_package: str) -> Iterator[Mapping[str, object]]:
    """Yield the local variables of each caller whose module is outside `excluded_package`."""
    for frame in _iterate_frames(sys._getframe(1)):
        if frame.f_globals.get("__package__") != excluded_package:
            yield frame.f_locals


def iterate_calling_objects() -> Iterator[object]:
    """Yield `self` of each calling method, also in the tasks that started this one.

    Without these frames, a `CORSMiddleware` that wraps the app from outside exposes our headers
    only if the user lists them.
    """
    for frame in _iterate_frames(sys._getframe(1)):
        yield frame.f_locals.get("self")
    try:
        task = anyio.get_current_task()
    except anyio.NoEventLoopError:
        return
    tasks = {task.id: task for task in anyio.get_running_tasks()} if task.parent_id else {}
    while task.parent_id in tasks:
        task = tasks.pop(task.parent_id)
        coroutine: object = task.coro
        while suspended_frame := getattr(coroutine, "cr_frame", None):
            yield suspended_frame.f_locals.get("self")
            coroutine = getattr(coroutine, "cr_await", None)


def _iterate_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def set_default_exception_handler(error: Exception, handler: Callable[..., object]) -> None:
    """If Starlette has just caught `error`, register `handler` unless the app has its own.

    Without the private scope key, a refusal keeps its status and headers, but has the
    framework's body.
    """
    if error.__traceback__ is not None:
        scope = error.__traceback__.tb_frame.f_locals.get("scope")
        if isinstance(scope, dict) and (handlers := scope.get("starlette.exception_handlers")):
            handlers_by_class, _ = handlers
            handlers_by_class.setdefault(type(error), handler)


@cache
def has_route_exit_stack() -> bool:
    """Return whether FastAPI puts an exit stack in the scope, under `ROUTE_EXIT_STACK_KEY`.

    Without it, a route's limit uses a `yield` dependency, which costs more per request.
    """
    code = getattr(getattr(fastapi_dependencies, "solve_dependencies", None), "__code__", None)
    return code is not None and ROUTE_EXIT_STACK_KEY in code.co_consts


def push_exit_callback(stack: AsyncExitStack, callback: ExitCallback) -> None:
    """Add `callback` to `stack`.

    Without `_exit_callbacks` this uses `push_async_exit`, which is slower than a check.
    """
    try:
        stack._exit_callbacks.append((False, callback))  # type: ignore[attr-defined]
    except AttributeError:
        stack.push_async_exit(callback)


def wrap_receive(connection: object, wrap: Callable[[Receive], Receive]) -> None:
    """Make a `Request` or `WebSocket` read from `wrap(receive)`.

    Without `_receive`, a request that is delayed on a route is served even if its client leaves.
    """
    attributes = vars(connection)
    if "_receive" in attributes:
        attributes["_receive"] = wrap(attributes["_receive"])


def clear_cached_headers(response: object) -> None:
    """Make `response.headers` reflect a `raw_headers` list that has been replaced.

    Without `_headers`, an outer decorator's later changes to the headers may be lost.
    """
    vars(response).pop("_headers", None)


def add_cors_exposed_headers(cors_middleware: object, names: str) -> None:
    """Add the comma-separated `names` to the headers that a `CORSMiddleware` exposes.

    Without `simple_headers`, browsers read our headers only if the user lists them.
    """
    headers = getattr(cors_middleware, "simple_headers", {})
    exposed = headers.get("Access-Control-Expose-Headers", "")
    if names not in exposed:
        headers["Access-Control-Expose-Headers"] = f"{exposed}, {names}" if exposed else names


def get_redis_transport(connection: object) -> asyncio.Transport | None:
    """Return the transport of a redis-py `connection`, or `None` if it has no socket.

    Without `_writer`, replies are read through redis-py, which is slower.
    """
    transport = getattr(getattr(connection, "_writer", None), "transport", None)
    return transport if hasattr(transport, "set_protocol") else None
