"""Compares path templates by generating concrete paths, which are matched as requests would be."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from starlette.convertors import CONVERTOR_TYPES

from ratelimit_asgi.rules.paths import PathPattern

_PARAMETER = re.compile(r"\{\w+(?::(\w+))?\}")
# The first value that a convertor accepts represents all of its values, so the broadest are first.
_SAMPLE_VALUES = ("~/~", "~", "70707.5", "70707", "0a0a0a0a-0a0a-4a0a-8a0a-0a0a0a0a0a0a")


def build_sample_paths(template: str, patterns: Iterable[tuple[PathPattern, int]]) -> list[str]:
    """Return a typical path of `template`, then for each pattern some paths that may match both.

    Each pattern comes with the number of leading segments that a mount hides from it.
    """
    paths = [_fill_template(template) or "/"]
    segments = template.split("/")
    for pattern, depth in patterns if "{" in template else ():
        pattern_segments = [*segments[: depth + 1], *pattern.text.split("/")[1:]]
        merged = _merge_segments(segments, pattern_segments)
        paths += [path for path in merged if matches_template(template, path)]
    return list(dict.fromkeys(paths))


def matches_sample(path: str, depth: int, pattern: PathPattern) -> bool:
    """Return whether `pattern` matches the sample `path` without its first `depth` segments."""
    path = "/" + "/".join(path.split("/")[depth + 1 :])
    if "<" in path:
        # A custom convertor has no sample value, so its name stands in both path and pattern.
        filled = _fill_template(pattern.text)
        if path == filled or (filled.endswith("/*") and f"{path}/".startswith(filled[:-1])):
            return True
    return bool(pattern.match(path))


def matches_template(template: str, path: str) -> bool:
    """Return whether the route `template` matches `path`."""
    if "{" not in template:
        return template == path
    return _compile_template(template).fullmatch(path) is not None


def _merge_segments(route_segments: list[str], pattern_segments: list[str]) -> Iterator[str]:
    """Yield paths that have the pattern's segments wherever the route accepts them."""
    yield _fill_template("/".join(pattern_segments)).replace("*", "~")
    merged = []
    for route_segment, pattern_segment in zip(route_segments, pattern_segments, strict=False):
        value = _fill_template(pattern_segment)
        is_accepted = value != "*" and matches_template(route_segment, value)
        merged.append(value if is_accepted else _fill_template(route_segment))
    yield "/".join(merged)
    remainder = route_segments[len(merged) :] or pattern_segments[len(merged) :]
    yield "/".join([*merged, *map(_fill_template, remainder)]).replace("*", "~")


@lru_cache(maxsize=4096)
def _fill_template(template: str) -> str:
    return _PARAMETER.sub(_get_sample_value, template)


def _get_sample_value(parameter: re.Match[str]) -> str:
    name = parameter[1] or "str"
    regex = CONVERTOR_TYPES[name].regex
    return next((value for value in _SAMPLE_VALUES if re.fullmatch(regex, value)), f"<{name}>")


@lru_cache(maxsize=4096)
def _compile_template(template: str) -> re.Pattern[str]:
    parts = _PARAMETER.split(template)
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [f"(?:{CONVERTOR_TYPES[name or 'str'].regex})" for name in parts[1::2]]
    return re.compile("".join(parts))
