"""The workers of one server share counters by default, and separate servers do not."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from tests.support.http import connect_to_each_worker, open_connection, send_to_each_worker
from tests.support.polling import wait_until
from tests.support.servers import find_free_port, is_listening, run_server

APP = "tests.integration.apps.workers:app"
UVICORN = "uvicorn {app} --port {port} --log-level warning --timeout-keep-alive 60"
GUNICORN = "gunicorn {app} -b 127.0.0.1:{port} -k asgi -w 4 --keep-alive 60 --no-control-socket"
SERVER_COMMANDS = {
    "uvicorn": f"{UVICORN} --workers 4",
    "gunicorn": GUNICORN,
    "gunicorn-preload": f"{GUNICORN} --preload",
    "hypercorn": "hypercorn {app} -b 127.0.0.1:{port} -w 4 --keep-alive 60",
    "granian": "granian {app} --interface asgi --host 127.0.0.1 --port {port} --workers 4",
}

SIBLING_SERVERS_SOURCE = """
import multiprocessing, sys, uvicorn
context = multiprocessing.get_context(sys.argv[1])
for port in sys.argv[3:]:
    options = {"port": int(port), "log_level": "warning"}
    context.Process(target=uvicorn.run, args=[sys.argv[2]], kwargs=options).start()
"""


@pytest.fixture
def serve_app(tmp_path):
    """A context manager that runs a server command with `TMPDIR=tmp_path`, and yields its port."""

    @contextmanager
    def run_command(command, **env):
        port = find_free_port()
        arguments = [sys.executable, "-m", *command.format(app=APP, port=port).split()]
        with run_server(arguments, port, env={"TMPDIR": str(tmp_path), **env}):
            yield port

    return run_command


def list_run_directories(tmp_path):
    return [*tmp_path.glob("ratelimit-asgi-*/*")]


async def count_statuses(port, path, request_count, worker_count=4):
    return Counter(await send_to_each_worker(port, path, request_count, worker_count))


@pytest.mark.parametrize("server", SERVER_COMMANDS)
async def test_four_workers_admit_exact_amount(serve_app, server):
    with serve_app(SERVER_COMMANDS[server]) as port:
        assert await count_statuses(port, "/default/", 1000) == {200: 100, 429: 900}


async def test_limiters_in_one_app_have_separate_counters(serve_app):
    with serve_app(SERVER_COMMANDS["gunicorn-preload"]) as port:
        for path in ["/explicit-0/", "/explicit-1/", "/implicit-0/", "/implicit-1/"]:
            assert await count_statuses(port, path, 48) == {200: 10, 429: 38}, path


async def test_counters_survive_worker_killed_under_load(serve_app):
    statuses = Counter()

    async def send_requests(get_path, pid_to_kill=None):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            for index in range(300):
                request = asyncio.create_task(get_path("/large/"), eager_start=True)
                if pid_to_kill and index == 100:
                    os.kill(pid_to_kill, signal.SIGKILL)
                status = (await request).status
                statuses[status] += 1

    with serve_app(SERVER_COMMANDS["uvicorn"]) as port:
        async with connect_to_each_worker(port) as connections:
            pid, get_path = connections.popitem()
            other_batches = map(send_requests, connections.values())
            await asyncio.gather(send_requests(get_path, pid), *other_batches)
        assert statuses.total() in {1000, 1001}
        # This waits for the replacement worker, and includes it.
        statuses += await count_statuses(port, "/large/", 1000)
    # The request that was in flight in the killed worker may have been charged.
    assert statuses[200] in {1499, 1500}
    assert statuses.keys() == {200, 429}


@pytest.mark.parametrize("server", ["uvicorn", "gunicorn-preload"])
async def test_server_runs_share_no_counters_and_remove_stale_directories(
    serve_app, server, tmp_path
):
    command = SERVER_COMMANDS[server].replace(" 4", " 2")

    async def count_admitted(port):
        return (await count_statuses(port, "/default/", 120, worker_count=2))[200]

    with serve_app(command) as first_port:
        assert await count_admitted(first_port) == 100
        for _ in range(2):
            with serve_app(command) as second_port:
                assert await count_admitted(second_port) == 100
            assert len(list_run_directories(tmp_path)) == 2
        assert await count_admitted(first_port) == 0


async def test_reload_resets_counters(serve_app, tmp_path):
    (watched_file := tmp_path / "source.py").touch()
    with serve_app(f"{UVICORN} --reload --reload-dir {tmp_path}") as port:
        worker_pids = set()
        while len(worker_pids) < 2:
            if worker_pids:
                watched_file.write_text(f"# {time.time()}")
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                async with open_connection(port) as get_path:
                    if (pid := (await get_path("/worker")).worker) not in worker_pids:
                        statuses = [(await get_path("/explicit-0/")).status for _ in range(11)]
                        assert statuses == [200] * 10 + [429]
                        worker_pids.add(pid)
            await asyncio.sleep(0.3)
    assert list_run_directories(tmp_path) == []


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
async def test_servers_started_by_multiprocessing_have_separate_counters(start_method):
    ports = find_free_port(), find_free_port()
    command = [sys.executable, "-c", SIBLING_SERVERS_SOURCE, start_method, APP, *ports]
    with run_server(command, ports[0]):
        wait_until(lambda: is_listening(ports[1]))
        for port in ports:
            statuses = await count_statuses(port, "/explicit-0/", 12, worker_count=1)
            assert statuses == {200: 10, 429: 2}


async def test_four_workers_admit_exact_amount_on_redis_and_during_outage(serve_app, redis_process):
    with serve_app(SERVER_COMMANDS["uvicorn"], TEST_STORE=redis_process.url) as port:
        assert await count_statuses(port, "/redis/", 1000) == {200: 100, 429: 900}
        redis_process.kill()
        await asyncio.sleep(1)  # The TTL of the refusal cache.
        assert await count_statuses(port, "/redis/", 1000) == {200: 100, 429: 900}
        # Limiters on different Redis databases have different fallback stores.
        for path in ["/database-0/", "/database-1/"]:
            assert await count_statuses(port, path, 48) == {200: 10, 429: 38}


async def test_workers_share_counters_if_default_directory_is_world_writable(serve_app, tmp_path):
    default_directory = tmp_path / f"ratelimit-asgi-{os.getuid()}"
    default_directory.mkdir()
    default_directory.chmod(0o777)
    with serve_app(f"{UVICORN} --workers 2") as port:
        assert await count_statuses(port, "/explicit-0/", 48, worker_count=2) == {200: 10, 429: 38}
    assert [*default_directory.iterdir()] == []
