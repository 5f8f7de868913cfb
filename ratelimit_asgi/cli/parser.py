"""Defines the commands, their options and their help texts."""

from argparse import ArgumentParser
from typing import NoReturn, override

from ratelimit_asgi.errors import ConfigError

from .formatting import redact_message


class _RaisingParser(ArgumentParser):
    """Raises `ConfigError` for invalid arguments, so that they are reported like other errors."""

    @override
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{redact_message(message)} (see {self.prog} --help)")


def build_parser() -> ArgumentParser:
    """Return the parser. The `command` attribute of its result is the name of the command."""
    parser = _RaisingParser(
        prog="ratelimit-asgi",
        description="List an app's rate limits, and inspect or reset a client's counters.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary, add_arguments in [
        ("routes", "list each route with the limits that apply to it", _add_routes_arguments),
        ("inspect", "show one client's counters and bans in the live store", _add_usage_arguments),
        ("reset", "clear one client's counters and bans in the live store", _add_usage_arguments),
        ("demo", "serve a page that demonstrates each kind of limit", _add_demo_arguments),
    ]:
        description = f"{summary.capitalize()}."
        add_arguments(commands.add_parser(name, help=summary, description=description))
    return parser


def _add_app_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("app", metavar="MODULE:APP", help="the app, or its factory")
    parser.add_argument(
        "--app-dir", default=".", metavar="DIR", help="the directory that contains MODULE"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_routes_arguments(parser: ArgumentParser) -> None:
    _add_app_arguments(parser)
    parser.add_argument("--check", action="store_true", help="exit with 1 if there is a finding")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATH",
        help="omit the findings for this path, such as /health or '/docs/*'; may be repeated",
    )


def _add_usage_arguments(parser: ArgumentParser) -> None:
    _add_app_arguments(parser)
    parser.add_argument(
        "client",
        nargs="+",
        metavar="CLIENT",
        help="an address, a user, a header value or a key; several for a tuple; - reads stdin",
    )
    parser.add_argument(
        "--rule", help="the name of a rule or a direct call, or a route such as 'POST /login'"
    )
    parser.add_argument(
        "--limit",
        help="this client's limit from a limit function or a direct call, "
        "such as 100/minute or '10/second burst 30'",
    )


def _add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port",
        type=int,
        default=8000,
        metavar="N",
        help="the port to listen on, or 0 for any free port (default: %(default)s)",
    )
    parser.add_argument(
        "--workers",
        type=int,
        default=1,
        metavar="N",
        help="the number of worker processes (default: %(default)s)",
    )
    parser.add_argument(
        "--store", metavar="URL", help="an optional store, such as redis://localhost:6379"
    )
