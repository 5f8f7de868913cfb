"""examples/quickstart.py, in a uvicorn process."""

import httpx2

from tests.support.servers import run_uvicorn_process


def test_quickstart_enforces_route_and_global_limits():
    with (
        run_uvicorn_process("examples.quickstart:app") as url,
        httpx2.Client(base_url=url) as client,
    ):
        assert [client.get("/search?q=tea").status_code for _ in range(6)] == [200] * 5 + [429]
        assert client.get("/").headers["x-ratelimit-remaining"] == "93"
