import re
import shlex

from starlette.testclient import TestClient

from tests.support.servers import ROOT


def test_commands_print_documented_output(project, monkeypatch):
    page = (ROOT / "docs/cli.md").read_text()
    monkeypatch.setenv("REDIS_URL", f"shared://{project.directory}/counters")
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    project.write_module(source.replace('"REDIS_URL")', '"REDIS_URL"), clock=lambda: 1800000000'))
    with TestClient(project.import_app_module().app, client=("192.0.2.1", 1234)) as client:
        assert [client.post("/login").status_code for _ in range(4)] == [200, 200, 200, 429]
    examples = re.findall(r"^\$ ratelimit-asgi (.*)\n((?:[^$`].*\n|\n)*)", page, re.MULTILINE)
    assert len(examples) == 3
    for command, expected_output in examples:
        arguments = shlex.split(command.replace("main:", "shop:"))
        assert project.run_command(*arguments).stdout == expected_output
