"""A temporary user project on which tests run the command line."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from textwrap import dedent

import pytest

from ratelimit_asgi.cli import main
from tests.support.servers import ROOT

IMPORTS = """\
import os
from fastapi import APIRouter, Depends, FastAPI, Request, WebSocket
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Host, Mount, Route, Router
from ratelimit_asgi import *
from ratelimit_asgi import keys
"""


@dataclass
class CommandResult:
    exit_status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def lines(self):
        """The lines of stdout, without column padding."""
        return [" ".join(line.split()) for line in self.stdout.splitlines()]

    def get_error(self):
        """Assert that the command failed with a one-line error, and return that error."""
        assert self.exit_status == 2
        [line] = self.stderr.splitlines()
        return line.removeprefix("ratelimit-asgi: ")


class Project:
    """A user's `directory`, whose app is `shop:app`."""

    def __init__(self, directory, capsys):
        self.directory = directory
        self._capsys = capsys
        self._module_names = set()

    def write_module(self, source, name="shop"):
        (self.directory / f"{name}.py").write_text(IMPORTS + dedent(source))
        self._module_names.add(name)
        invalidate_caches()

    def import_app_module(self):
        sys.path.insert(0, str(self.directory))
        return import_module("shop")

    def unload_modules(self):
        for name in self._module_names:
            sys.modules.pop(name, None)

    def run_command(self, *arguments):
        """Run the command in this process, where it shares the imported `shop` module."""
        self._capsys.readouterr()
        return CommandResult(main(arguments), *self._capsys.readouterr())

    def run_subprocess(self, *arguments, stdout=subprocess.PIPE):
        process = subprocess.run(
            [sys.executable, "-W", "error", "-m", "ratelimit_asgi", *arguments],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )
        return CommandResult(process.returncode, process.stdout, process.stderr)


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # The command must add the project's directory itself, and that must not outlive the test.
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    project = Project(tmp_path, capsys)
    yield project
    project.unload_modules()
