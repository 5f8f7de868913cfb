"""Imports the app that `MODULE:APP` specifies, and finds its rules and limiters."""

import inspect
import sys
import traceback
from annotationlib import Format
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import cast

from ratelimit_asgi import ConfigError, Limiter
from ratelimit_asgi.asgi.enforcer import Enforcer
from ratelimit_asgi.asgi.routes import iterate_layers, iterate_routes
from ratelimit_asgi.inspection.inventory import RouteInventory

from .formatting import redact_message

_ASGI_ARGUMENT_COUNT = 3


@dataclass(frozen=True)
class Target:
    """The app or limiter on which a command operates."""

    inventory: RouteInventory | None
    """`None` if the target is a `Limiter` instead of an app."""
    enforcers: list[Enforcer]
    """One for each limiter that the app uses or its module defines."""


def load_target(import_string: str, app_directory: str) -> Target:
    """Import `import_string`, of the form `module:name`, or raise `ConfigError`.

    The module may be a file path. The name, by default `app`, may refer to a factory.
    """
    module_name, _, attribute_path = map(str.strip, import_string.partition(":"))
    attribute_path = attribute_path.removesuffix("()") or "app"
    import_root = Path(app_directory).resolve()
    if module_name.endswith(".py") or "/" in module_name:
        module_path = (import_root / module_name).resolve().with_suffix("")
        if not module_path.is_relative_to(import_root):
            import_root = module_path.parent
        module_name = ".".join(module_path.relative_to(import_root).parts)
    if not (module_name and all(name.isidentifier() for name in attribute_path.split("."))):
        raise ConfigError(f"cannot parse {import_string!r}; specify the app as in 'main:app'")
    sys.path.insert(0, str(import_root))
    try:
        # Output that the app prints during import would corrupt the JSON.
        with redirect_stdout(sys.stderr):
            return _build_target(import_module(module_name), attribute_path)
    except (Exception, SystemExit) as error:
        cause = _format_load_error(error, module_name, import_root)
        raise ConfigError(f"cannot load {import_string}: {cause}") from None


def _build_target(module: ModuleType, attribute_path: str) -> Target:
    app = attrgetter(attribute_path)(module)
    if _is_factory(app):
        app = app()
    if isinstance(app, Limiter):
        return Target(None, [app.enforcer])
    if not _accepts_arguments(app, _ASGI_ARGUMENT_COUNT):
        raise ConfigError(f"{attribute_path} is a {type(app).__name__}, not an ASGI app")
    # This builds the middleware stacks, so the inventory also sees middleware from a factory.
    apps = [app, *(route.app for route in iterate_routes(app) if route.is_mount)]
    layers = [layer for outer_app in apps for layer in iterate_layers(outer_app)]
    inventory = RouteInventory(app)
    enforcers = [attached.enforcer for attached in inventory.rules]
    for value in [*(getattr(layer, "limiter", None) for layer in layers), *vars(module).values()]:
        # `isinstance` would evaluate the module's lazy proxies.
        if issubclass(type(value), Limiter):
            enforcers.append(cast(Limiter, value).enforcer)
    return Target(inventory, list(dict.fromkeys(enforcers)))


def _is_factory(value: object) -> bool:
    is_synchronous = inspect.isfunction(value) and not inspect.iscoroutinefunction(value)
    return _accepts_arguments(value, 0) and (
        is_synchronous or not _accepts_arguments(value, _ASGI_ARGUMENT_COUNT)
    )


def _accepts_arguments(value: object, argument_count: int) -> bool:
    if not callable(value):
        return False
    try:
        inspect.signature(value, annotation_format=Format.FORWARDREF).bind(*range(argument_count))
    except TypeError, ValueError:
        return False
    return True


def _format_load_error(error: BaseException, module_name: str, import_root: Path) -> str:
    """Return `error` as one line, with its innermost location in the user's source files."""
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        return f"no module {error.name!r} in {import_root}; specify its directory with --app-dir"
    message = str(error)
    if not isinstance(error, ConfigError):
        message = f"{type(error).__name__}: {redact_message(message)}"
    library_roots = Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parent.parent
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_relative_to(import_root) and not any(map(path.is_relative_to, library_roots)):
            return f"{path.relative_to(import_root)}, line {frame.lineno}: {message}"
    return message
