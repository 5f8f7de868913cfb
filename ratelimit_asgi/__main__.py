"""Runs the command line as `python -m ratelimit_asgi`."""

import sys

from ratelimit_asgi.cli import main

if __name__ == "__main__":
    sys.exit(main())
