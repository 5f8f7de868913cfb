"""Validates the options that rules, limiters and the middleware have in common."""

import inspect
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable
from difflib import get_close_matches
from typing import Any, Protocol, cast, runtime_checkable

from ratelimit_asgi.algorithms import Algorithm
from ratelimit_asgi.errors import ConfigError
from ratelimit_asgi.keys.builtin import BuiltinKeyFunction

# The argument is an `HTTPConnection`, but a function for HTTP routes may declare a `Request`.
type RequestFunction[T] = Callable[[Any], T | Awaitable[T]]
"""A user's function of the connection, synchronous or asynchronous."""

_MAX_NAME_LENGTH = 200
_ADVICE_BY_OPTION = {
    "burst": "give it to the algorithm, as in TokenBucket('10/second', burst=30)",
    "queue": "give it to the algorithm, as in LeakyBucket('10/second', queue=20)",
    # The remaining options are slowapi's.
    "key_func": "use key=",
    "storage_uri": "give the URL as Limiter's first argument",
    "default_limits": "use FastAPI(dependencies=[limiter.depends(...)]), which counts per route",
    "application_limits": "use app.add_middleware(RateLimitMiddleware, limit=...)",
    "strategy": "give an algorithm as the limit, such as FixedWindow('100/minute')",
    "exempt_when": "use when=, with the opposite condition",
    "scope": "rules with the same name= share their counters",
    "error_message": "use Limiter(on_refusal=...)",
    "per_method": "each method has its own counter, unless rules share a name=",
    "headers_enabled": "the headers are always sent",
    "key_prefix": "use Limiter(prefix=...)",
}


@runtime_checkable
class Depends(Protocol):
    """FastAPI's `Depends(...)`."""

    @property
    def dependency(self) -> Callable[..., object] | None:
        """The function that FastAPI calls."""


def require_name(name: object) -> str:
    """Return `name`, the name of a rule or a direct call, without surrounding whitespace."""
    if not isinstance(name, str) or not 0 < len(name.strip()) <= _MAX_NAME_LENGTH:
        raise ConfigError(
            f"name must be a string of 1 to {_MAX_NAME_LENGTH} characters, such as 'login', "
            f"got {name!r:.60}"
        )
    return name.strip()


def require_callable(value: object, option: str, *parameters: str) -> Callable[..., object]:
    """Return `value`, the value of `option`, if it accepts `parameters` (or the connection)."""
    parameters = parameters or ("connection",)
    advice = f"give a function such as `lambda {', '.join(parameters)}: ...`"
    if option == "key":
        advice += ", or one of `keys`, such as keys.ip or keys.header('X-API-Key')"
    if isinstance(value, Depends):
        raise ConfigError(
            f"{option} cannot be Depends(...) here, as only the limit, key and cost of a FastAPI "
            f"route can; {advice}"
        )
    if isinstance(value, type) and issubclass(value, Algorithm | BuiltinKeyFunction):
        raise ConfigError(
            f"{option} is the class {value.__name__}; call it, as in TokenBucket('10/second') or "
            "keys.header('X-API-Key')"
        )
    function = cast(Callable[..., object], value)
    try:
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind(*parameters)
    except TypeError:
        raise ConfigError(
            f"{option}={value!r} cannot be called with ({', '.join(parameters)}); {advice}"
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    return function


def reject_unknown_options(options: Iterable[str], owner: type, *related: type) -> None:
    """Raise for the first of `options`, which the class `owner` does not accept.

    The message names a similar option, or the class among `related` that accepts it.
    """
    for option in options:
        valid_options = _list_options(owner)
        advice = [
            *filter(None, [_ADVICE_BY_OPTION.get(option)]),
            *(f"give it to {cls.__name__}(...)" for cls in related if option in _list_options(cls)),
            *(
                f"did you mean {similar!r}?"
                for similar in get_close_matches(option, valid_options, cutoff=0.5)
            ),
            f"its options are {', '.join(valid_options)}",
        ]
        raise ConfigError(f"{owner.__name__} has no option {option!r}; {advice[0]}")


def _list_options(owner: type) -> list[str]:
    parameters = inspect.signature(owner, annotation_format=Format.FORWARDREF).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
