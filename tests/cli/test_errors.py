import os
import socket

import pytest

from ratelimit_asgi.cli import usage
from tests.support.servers import RedisServer, find_free_port

APP_SOURCE = """
limiter = Limiter({store!r})
app = FastAPI(openapi_url=None, dependencies=[limiter.depends("1/hour")])
app.get("/")(lambda: None)
"""


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ([], "required: COMMAND"),
        (["route"], "invalid choice: 'route'"),
        (["inspect", "shop"], "required: CLIENT"),
        (["inspect", "shop", " "], "the client is empty"),
        (["inspect", "shop", "\udcff"], "the client is not valid Unicode"),
        (["inspect", "shop", *["hunter2"] * 5], "at most 4 parts, got 5"),
        (["inspect", "shop", "a", "--rule="], "must be a string of 1 to 200 characters"),
        (["inspect", "shop", "a", "--limit=5/minuet"], "cannot parse the limit '5/minuet'"),
        (["inspect", "shop", "a", "--limit="], "cannot parse the limit ''"),
        (["inspect", "shop:limiter", "a"], "specify --rule or --limit"),
        (["routes", "shop", "--ignore=docs"], "cannot parse the path 'docs'"),
        (["routes", "shop", "--store=redis://:hunter2@db"], "--store=redis://***@db"),
        (["demo", "--port=many"], "invalid int value: 'many'"),
        (["demo", "--workers=0"], "1 or more"),
        (["demo", "--store=mysql://a:hunter2@db"], "cannot use the store"),
    ],
)
def test_invalid_argument_prints_one_redacted_line(project, arguments, expected_error):
    project.write_module(APP_SOURCE.format(store=f"shared://{project.directory}/counters"))
    error = project.run_command(*arguments).get_error()
    assert expected_error in error
    assert "hunter2" not in error


def test_inspect_of_app_without_limiter_fails(project):
    project.write_module("app = FastAPI()")
    assert project.run_command("inspect", "shop", "a").get_error().startswith("found no Limiter")


@pytest.mark.parametrize(("store", "command"), [(None, "inspect"), ("memory://", "reset")])
def test_memory_store_fails_without_output(project, store, command):
    project.write_module(APP_SOURCE.format(store=store))
    result = project.run_command(command, "shop:app", "192.0.2.1")
    assert result.get_error().startswith("the counters are in the server's memory")
    assert result.stdout == ""


def test_memory_store_beside_redis_store_is_reported(project, redis_server):
    source = APP_SOURCE.format(store=redis_server.url)
    project.write_module(source + "app = RateLimitMiddleware(app, '9/hour')")
    error = project.run_command("reset", "shop:app", "192.0.2.1").get_error()
    assert error.startswith("some counters are in")


def test_unused_shared_store_fails_without_creating_directory(project):
    directory = project.directory / "counters"
    project.write_module(APP_SOURCE.format(store=f"shared://{directory}"))
    assert "on the server's host" in project.run_command("inspect", "shop:app", "a").get_error()
    assert not directory.exists()


def test_refused_connection_prints_one_redacted_line(project):
    port = find_free_port()
    project.write_module(APP_SOURCE.format(store=f"redis://:hunter2@127.0.0.1:{port}"))
    # In this process, pytest would capture any log records and warnings.
    result = project.run_subprocess("reset", "shop:app", "192.0.2.1")
    assert result.get_error().startswith("cannot use ")
    assert str(port) in result.stderr
    assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.server
def test_wrong_password_prints_one_redacted_line(project):
    with RedisServer("--requirepass", "right") as server:
        project.write_module(APP_SOURCE.format(store=f"redis://:hunter2@127.0.0.1:{server.port}"))
        error = project.run_command("inspect", "shop:app", "192.0.2.1").get_error()
    assert "password" in error
    assert "hunter2" not in error


def test_unresponsive_store_times_out(project, monkeypatch):
    monkeypatch.setattr(usage, "_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        project.write_module(APP_SOURCE.format(store=f"redis://127.0.0.1:{port}"))
        assert "0.2 s" in project.run_command("inspect", "shop:app", "192.0.2.1").get_error()


def test_broken_stdout_pipe_exits_without_traceback(project):
    project.write_module(APP_SOURCE.format(store=None))
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as pipe:
        result = project.run_subprocess("routes", "shop:app", stdout=pipe)
    assert (result.exit_status, result.stderr) == (2, "")
