"""Runs sections of the benchmark, and prints Markdown tables."""

import argparse
import logging
import multiprocessing
import os
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version

import redis

from benchmarks import direct, features, footprint, peers, scale, server, soak
from tests.support.servers import RedisServer

SECTIONS: dict[str, Callable[[RedisServer], None]] = {
    "peers": peers.print_report,
    "features": features.print_report,
    "scale": scale.print_report,
    "direct": direct.print_report,
    "server": server.print_report,
    "footprint": footprint.print_report,
    "soak": soak.print_report,
}


def main() -> None:
    """Run the sections that the command line names."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", choices=[*SECTIONS, "all"], help="by default peers; all omits soak"
    )
    section_names = parser.parse_args().sections or ["peers"]
    if "all" in section_names:
        section_names = [name for name in SECTIONS if name != "soak"]
    for name in section_names:
        # One process per section, so that its heap does not affect the next section's results.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            executor.submit(_run_section, name, name == section_names[0]).result()


def _run_section(name: str, is_first: bool) -> None:
    # Some peers log every refusal, and logging is not part of the comparison.
    logging.disable(logging.WARNING)
    with RedisServer() as store:
        if is_first:
            _print_versions(store)
        SECTIONS[name](store)


def _print_versions(store: RedisServer) -> None:
    with redis.from_url(store.url) as client:
        server_version = client.info()["redis_version"]
    libraries = ", ".join(
        f"{package} {version(package)}" for package in ("fastapi", "uvicorn", "uvloop", "redis")
    )
    print(
        f"Python {platform.python_version()}, {libraries}, Redis server {server_version}, "
        f"{os.cpu_count()} cores"
    )


if __name__ == "__main__":
    main()
