"""The README and the manual: code blocks run, references resolve, and the API is covered."""

import inspect
import os
import re
import subprocess
import sys
import textwrap
from annotationlib import Format
from dataclasses import fields

import pytest
from starlette.testclient import TestClient

import ratelimit_asgi
from ratelimit_asgi import Decision, Limiter, RateLimitMiddleware, Rule
from ratelimit_asgi.testing import isolated
from tests.support.servers import ROOT

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
CODE_FENCE_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

# Runs the NUL-separated blocks from stdin in `__main__`. Only a block with a top-level `await`
# runs inside an event loop.
BLOCK_RUNNER_SOURCE = """
import ast, asyncio, sys
with asyncio.Runner() as _runner:
    for _block in sys.stdin.read().split("\\0"):
        _code = compile(_block, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if _coroutine := eval(_code, globals()):
            _runner.run(_coroutine)
"""


@pytest.fixture(autouse=True)
def unset_redis_url(monkeypatch):
    """Keep the code blocks from connecting to the developer's own Redis."""
    monkeypatch.delenv("REDIS_URL", raising=False)


def read_python_blocks(page):
    """Return the Python blocks of `page`, padded so that tracebacks show its line numbers."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, fence.start(2)) + textwrap.dedent(fence[2])
        for fence in CODE_FENCE_PATTERN.finditer(text)
        if fence[1] == "python"
    ]


def read_prose(page):
    return CODE_FENCE_PATTERN.sub("", page.read_text())


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_python(*arguments, cwd, stdin=None):
    """Return the stdout of a subprocess, which isolates logging setup and metric registration."""
    process = subprocess.run(
        [sys.executable, "-W", "error", *arguments],
        input=stdin,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    # A warning from a finalizer is printed, and does not change the exit status.
    assert "Exception ignored" not in process.stderr, process.stderr
    return process.stdout


@pytest.mark.parametrize("page", [*filter(read_python_blocks, PAGES)], ids=lambda page: page.name)
def test_code_blocks_run_without_warnings(page, tmp_path):
    blocks = "\0".join(read_python_blocks(page))
    run_python("-c", BLOCK_RUNNER_SOURCE, page, cwd=tmp_path, stdin=blocks)


def test_testing_page_examples_succeed_under_pytest(tmp_path):
    source = "".join(read_python_blocks(DOCS / "testing.md"))
    (tmp_path / "test_app.py").write_text(source)

    report = run_python("-m", "pytest", "-q", "-W", "error", cwd=tmp_path)

    assert f"\n{source.count('def test_')} passed" in report


@pytest.mark.parametrize(
    ("method", "path", "amount"), [("POST", "/login", 5), ("GET", "/docs", 100)]
)
def test_readme_app_admits_exact_amounts(method, path, amount):
    namespace = {}
    exec("".join(read_python_blocks(README)), namespace)

    with isolated(), TestClient(namespace["app"]) as client:
        statuses = [client.request(method, path).status_code for _ in range(amount + 3)]

    assert statuses == [200] * amount + [429] * 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in read_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_paths_on_architecture_page_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|\.lua|/))`", read_prose(DOCS / "architecture.md"))
    roots = ROOT, ROOT / "ratelimit_asgi"
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_reference_covers_every_public_name_and_option():
    inline_code = " ".join(re.findall("`([^`]+)`", read_prose(DOCS / "reference.md")))
    names = {*ratelimit_asgi.__all__, *ratelimit_asgi.keys.__all__}
    names |= {field.name for field in fields(Decision)}
    names |= {name for name in vars(Limiter) if not name.startswith("_")}
    for public_class in Limiter, Rule, RateLimitMiddleware:
        signature = inspect.signature(public_class, annotation_format=Format.FORWARDREF)
        parameters = signature.parameters.values()
        names |= {option.name for option in parameters if option.kind != option.VAR_KEYWORD}

    assert names - set(re.findall(r"\w+", inline_code)) == set()


def test_limit_strings_in_reference_parse():
    page_text = (DOCS / "reference.md").read_text()
    section = page_text.partition("\n## Limits\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| [^`|]+ \| (`.*`) \|$", section, re.MULTILINE)
    limit_strings = re.findall("`([^`]+)`", " ".join(cells))
    assert len(limit_strings) > 10
    for limit_string in limit_strings:
        Rule(limit_string)
