"""The routes in docs/recipes.md behave as documented."""

import ast
import re

import pytest
from starlette.testclient import TestClient

from ratelimit_asgi.testing import isolated
from tests.support.servers import ROOT


@pytest.fixture
async def client():
    page_text = (ROOT / "docs" / "recipes.md").read_text()
    source = "".join(re.findall(r"^```python\n(.*?)^```", page_text, re.MULTILINE | re.DOTALL))
    namespace = {}
    with isolated():
        await eval(compile(source, "recipes.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
        yield TestClient(namespace["app"], headers={"X-API-Key": "key-a"})


async def test_plan_recipe_reports_usage(client):
    client.get("/reports")
    assert [part["remaining"] for part in client.get("/usage").json()] == [99, 999]


async def test_token_budget_recipe_settles_actual_cost(client):
    responses = [client.post("/complete", json={"prompt": "a b"}) for _ in range(2)]
    assert responses[0].text == "Your model's answer"
    assert f"a={10_000 - 5 - 502};" in responses[1].headers["ratelimit"]


async def test_login_recipe_counts_failures_since_last_success(client):
    passwords = ["a", "b", "open sesame", "c", "d", "e", "open sesame"]
    logins = [
        client.post("/login", json={"username": "user-a", "password": password})
        for password in passwords
    ]
    assert [login.status_code for login in logins] == [401, 401, 200, 401, 401, 401, 429]


async def test_websocket_recipe_limits_messages(client):
    with client.websocket_connect("/chat") as websocket:
        responses = [websocket.send_text("hello") or websocket.receive_json() for _ in range(31)]
    assert responses[29:] == [{"text": "hello"}, {"error": "rate_limit_exceeded", "retryAfter": 60}]


async def test_shadow_recipe_logs_without_refusing(client, capsys):
    assert {client.get("/search").status_code for _ in range(22)} == {200}
    assert capsys.readouterr().out.count("trial would refuse") == 2
