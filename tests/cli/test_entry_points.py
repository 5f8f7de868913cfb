import subprocess
import sys
from importlib.metadata import entry_points

import httpx2
import pytest

from ratelimit_asgi.cli import main
from tests.support.servers import find_free_port, run_server


def test_console_script_resolves_to_main():
    assert entry_points(group="console_scripts")["ratelimit-asgi"].load() is main


@pytest.mark.server
def test_demo_workers_share_counters():
    port = find_free_port()
    command = [sys.executable, "-m", "ratelimit_asgi", "demo", "--port", port, "--workers", 2]
    with run_server(command, port, stdout=subprocess.DEVNULL):
        url = f"http://127.0.0.1:{port}/api/ask/daily"
        with httpx2.Client(transport=httpx2.HTTPTransport(retries=8), timeout=60) as client:
            responses = [client.get(url, headers={"Connection": "close"}) for _ in range(5)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429, 429]
