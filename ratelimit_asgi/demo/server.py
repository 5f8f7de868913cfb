"""Starts the demo: validates the options, prints a usage guide and runs uvicorn."""

import os
import socket
from ipaddress import ip_address

lazy import uvicorn

from ratelimit_asgi import ConfigError, Limiter
from ratelimit_asgi._support.validation import require_extra

# Each worker is a new process that builds its own app, and reads the store URL from here.
STORE_ENV_VARIABLE = "RATELIMIT_DEMO_STORE"

USAGE_GUIDE = """\
The demo is at {url}/ (Ctrl+C stops it). Open it in a browser, or try:

  Five requests in ten seconds; the sixth gets a 429:
    for i in 1 2 3 4 5 6; do curl -si {url}/api/ping; echo; done

  Three for each user:
    curl -i -H 'X-User: user-a' {url}/api/ask

  One route each for fixed-window, sliding-window, sliding-log, token-bucket and leaky-bucket:
    curl -i {url}/api/algorithms/token-bucket

The dashboard is at {url}/dashboard/
"""


def serve(
    *, host: str = "127.0.0.1", port: int = 8000, workers: int = 1, store: str | None = None
) -> None:
    """Print a usage guide, and serve the demo until interrupted.

    `store` is a store URL for `Limiter`; with `None`, the workers share counters on this host.
    `port=0` selects a free port. An invalid option, a port in use or a missing extra raises
    `ConfigError`.
    """
    require_extra("demo", "fastapi", "uvicorn")
    if workers < 1:
        raise ConfigError(f"workers={workers} is invalid; use 1 or more")
    # Validate the URL once here, so that it does not fail in every worker.
    Limiter(store)
    bound_address, port = _probe_bind_address(host, port)
    url_host = f"[{host}]" if ":" in host else host
    if ip_address(bound_address).is_unspecified:
        url_host = "localhost"
    print(USAGE_GUIDE.format(url=f"http://{url_host}:{port}"), flush=True)
    os.environ[STORE_ENV_VARIABLE] = store or ""
    uvicorn.run(
        "ratelimit_asgi.demo.app:create_app_from_environment",
        factory=True,
        host=host,
        port=port,
        workers=workers,
        log_level="warning",
        # uvicorn would trust X-Forwarded-For from loopback, which is every client's address.
        proxy_headers=False,
    )


def _probe_bind_address(host: str, port: int) -> tuple[str, int]:
    """Return the address and port that uvicorn will bind, or raise before the guide is printed."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            # uvicorn also sets this. Without it, sockets in TIME_WAIT would block a restart.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            probe.bind((host, port))
            return probe.getsockname()[:2]  # type: ignore[no-any-return]
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --port or --host."
        ) from None
