"""Installs the peers in a separate virtual environment, and runs the benchmarks there."""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = ROOT / ".peers"
PYTHON = ENVIRONMENT / "bin" / "python"
INSTALLED_MARKER = ENVIRONMENT / "installed"

if not INSTALLED_MARKER.exists():
    print(f"Installing the peers in {ENVIRONMENT}", flush=True)
    venv.create(ENVIRONMENT, with_pip=True)
    # traffik's metadata excludes Python 3.15, although it runs on that version.
    pip_arguments = ["--ignore-requires-python", "--group", "bench", "--editable", ".[redis,demo]"]
    subprocess.run(
        [PYTHON, "-m", "pip", "install", "--quiet", *pip_arguments], cwd=ROOT, check=True
    )
    INSTALLED_MARKER.touch()
sys.exit(subprocess.call([PYTHON, "-m", "benchmarks.run", *sys.argv[1:]], cwd=ROOT))
