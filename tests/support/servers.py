"""Start and stop real servers on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import uvicorn

from tests.support.polling import wait_until

ROOT = Path(__file__).parents[2]
"""The repository's root directory."""

servers_allowed = True
"""False while a test without the `server` marker runs."""


def require_server_marker():
    """Fail the current test if it lacks the `server` marker. Do nothing outside pytest."""
    if not servers_allowed:
        pytest.fail("this test starts a server or a browser: add @pytest.mark.server")


def find_program(name):
    """Return the path of `name` on PATH. If it is missing, skip the test, or fail it in CI."""
    require_server_marker()
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.getenv("CI") else pytest.skip)(f"{name} is not on PATH")
    return path


def find_free_port():
    """Return a loopback port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    """Return whether the loopback `port` accepts connections."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_server(command, port, *, env=None, cwd=ROOT, **popen_options):
    """Run `command` in its own process group, and yield the process once it listens on `port`."""
    require_server_marker()
    with subprocess.Popen(
        [str(argument) for argument in command],
        env=os.environ | (env or {}),
        cwd=cwd,
        start_new_session=True,
        **popen_options,
    ) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None, f"{command} exited before it listened on port {port}"
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def run_uvicorn_process(target, *flags, env=None):
    """Serve `target` ("module:app") from a subprocess, and yield its URL."""
    port = find_free_port()
    command = [sys.executable, "-m", "uvicorn", target, "--port", port, "--log-level", "warning"]
    with run_server([*command, *flags], port, env=env):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def run_uvicorn_thread(app):
    """Serve `app` from a thread of this process, and yield its URL."""
    require_server_marker()
    port = find_free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, access_log=False))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join(10)


class RedisServer:
    """A Redis or Valkey process, as a context manager. `config` is the text of redis.conf."""

    def __init__(self, *flags, binary="redis-server", config="", port=None):
        self.binary = find_program(binary)
        self.flags = [str(argument) for argument in flags]
        self.config = config
        self.port = port or find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp())
        (self.directory / "redis.conf").write_text(self.config)
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()
        shutil.rmtree(self.directory)

    def start(self):
        """Start the process with no data, and wait until it listens."""
        base_flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            [self.binary, self.directory / "redis.conf", *base_flags, *self.flags],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
        )
        wait_until(lambda: is_listening(self.port))

    def kill(self):
        """Kill the process, and wait until it has exited."""
        self.process.kill()
        self.process.wait()

    def suspend(self):
        """Stop the process with SIGSTOP: connections stay open and receive no replies."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        """Continue a suspended process."""
        self.process.send_signal(signal.SIGCONT)
