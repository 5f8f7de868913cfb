"""The `ratelimit-asgi` command."""

import asyncio
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from ratelimit_asgi.errors import ConfigError, StoreError
lazy from ratelimit_asgi.demo import serve

from .loader import Target, load_target
from .parser import build_parser
from .routes import build_route_report, print_route_report
from .selection import select_policies
from .usage import collect_usage_rows
from .usage_report import print_usage_report

_EXIT_SUCCESS = 0
_EXIT_FINDINGS = 1
_EXIT_ERROR = 2
_EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    try:
        exit_status = _run_command(build_parser().parse_args(arguments))
        sys.stdout.flush()
    except (ConfigError, StoreError) as error:
        print("ratelimit-asgi:", *str(error).splitlines(), file=sys.stderr)
        return _EXIT_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would raise a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_ERROR
    return exit_status


def _run_command(options: Namespace) -> int:
    if options.command == "demo":
        serve(host=options.host, port=options.port, workers=options.workers, store=options.store)
        return _EXIT_SUCCESS
    target = load_target(options.app, options.app_dir)
    if options.command == "routes":
        return _run_routes_command(target, options)
    return _run_usage_command(target, options)


def _run_routes_command(target: Target, options: Namespace) -> int:
    if target.inventory is None:
        raise ConfigError("a Limiter has no routes; specify the app, as in 'main:app'")
    report = build_route_report(target.inventory, options.ignore)
    print_route_report(report, as_json=options.json)
    return _EXIT_FINDINGS if options.check and report["findings"] else _EXIT_SUCCESS


def _run_usage_command(target: Target, options: Namespace) -> int:
    """Run `inspect` or `reset` on the stores that this process can access."""
    client_parts = [
        sys.stdin.readline().rstrip("\r\n") if part == "-" else part for part in options.client
    ]
    selections = select_policies(target, options.rule, options.limit)
    accessible = [selection for selection in selections if selection.is_accessible]
    if accessible:
        reset = options.command == "reset"
        rows = asyncio.run(collect_usage_rows(accessible, client_parts, reset=reset))
        print_usage_report(rows, accessible, as_json=options.json)
    # An in-memory limiter without selected rules may be unrelated to this client.
    if not accessible or any(
        selection.rules and not selection.is_accessible for selection in selections
    ):
        raise ConfigError(
            f"{'some' if accessible else 'the'} counters are in the server's memory, which other "
            "processes cannot access; run this command with the server's environment, configure "
            "the Limiter with a redis:// or shared:// store, or use the dashboard"
        )
    return _EXIT_SUCCESS
