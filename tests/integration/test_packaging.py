"""The built wheel, imported outside the checkout and without any extras."""

import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

from tests.support.servers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

LIMITED_APP_SOURCE = """
import asyncio
from starlette.responses import Response
import ratelimit_asgi.client, ratelimit_asgi.testing
from ratelimit_asgi import *

app = RateLimitMiddleware(Response(), limit="2/minute")

async def send(message):
    if "status" in message:
        print(message["status"])

for _ in range(3):
    asyncio.run(app({"type": "http", "method": "GET", "path": "/", "headers": []}, None, send))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    # This builds the wheel from the sdist, so a file that is missing from either is detected.
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", output_directory, ROOT]
    subprocess.run(command, check=True)
    with ZipFile(*output_directory.glob("*.whl")) as archive:
        yield archive


def find_required_distributions(requirements):
    """Yield the installed distributions that `requirements` need transitively, without extras."""
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or requirement.marker.evaluate():
            yield (dependency := distribution(requirement.name))
            yield from find_required_distributions(dependency.requires)


@pytest.fixture(scope="module")
def run_isolated_python(wheel, tmp_path_factory):
    """A function that runs Python with only the wheel and its dependencies importable."""
    site_directory = tmp_path_factory.mktemp("site")
    wheel.extractall(site_directory)
    for dependency in find_required_distributions(PROJECT["dependencies"]):
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (site_directory / name).exists():
                (site_directory / name).symlink_to(dependency.locate_file(name))

    def run_python(*arguments):
        command = [sys.executable, "-E", "-S", "-W", "error", *arguments]
        return subprocess.run(command, cwd=site_directory, capture_output=True, text=True)

    return run_python


def test_wheel_contains_exactly_package_files(wheel):
    source_files = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "ratelimit_asgi").rglob("[!.]*")
        if path.is_file() and path.suffix != ".pyc"
    }
    wheel_files = {name for name in wheel.namelist() if ".dist-info/" not in name}

    assert wheel_files == source_files
    assert {"lua", "html", "js", "css", "typed"} <= {
        name.rpartition(".")[2] for name in wheel_files
    }


def test_middleware_works_without_extras(run_isolated_python):
    process = run_isolated_python("-c", LIMITED_APP_SOURCE)

    assert (process.stdout.split(), process.stderr) == (["200", "200", "429"], "")


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("redis", ["-c", "from ratelimit_asgi import Limiter; Limiter('redis://127.0.0.1')"]),
        ("demo", ["-m", "ratelimit_asgi", "demo"]),
    ],
)
def test_missing_extra_error_names_install_command(run_isolated_python, extra, arguments):
    process = run_isolated_python(*arguments)

    assert process.returncode != 0
    assert f'pip install ".[{extra}]"' in process.stderr
