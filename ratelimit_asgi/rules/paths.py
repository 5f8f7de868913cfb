"""Matches paths against Starlette templates, at a cost that does not grow with their number."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote

from starlette.routing import compile_path
from starlette.types import Scope

from ratelimit_asgi.errors import ConfigError

_PARAMETER = re.compile(r"\{[A-Za-z_]\w*(:[A-Za-z_]\w*)?\}")
# Globs, regular expressions, other frameworks' parameters, a query, or several paths in one.
_UNSUPPORTED_SYNTAX = re.compile(r"[*?#{}<>\\|]|/[:(\[]|/\.\+|[\s,;]/|\$\Z")
_MAY_SPAN_SEGMENTS = re.compile(r"\*|\{\w+:(?!(str|int|float|uuid)\})")


class PathPattern:
    """A `path` template such as `/users/{id}`. A final `/*` also matches everything below it."""

    def __init__(self, path: object) -> None:
        self.text = text = unquote(path.strip()) if isinstance(path, str) else ""
        if text == "*":
            self.text = text = "/*"
        template = text.removesuffix("/*")
        if not text.startswith("/") or _UNSUPPORTED_SYNTAX.search(_PARAMETER.sub("", template)):
            raise ConfigError(
                f"cannot parse the path {path!r}; give one path that starts with '/', "
                "write parameters as in '/users/{id}', omit any query, and use '*' only "
                "as in '/api/*'"
            )
        try:
            pattern = compile_path(template or "/")[0].pattern if template else r"\Z"
        except (AssertionError, KeyError, ValueError) as error:
            raise ConfigError(f"cannot parse the path {path!r}: {error}") from None
        if template != text:
            pattern = re.sub(r"(\\Z|\$)$", r"(?:/|\\Z)", pattern)
        self.match = re.compile(pattern).match


@dataclass(slots=True)
class _Node:
    """A node of the trie of path segments."""

    children: dict[str | None, _Node] = field(default_factory=dict)
    """Keyed by the next segment, or by `None` for a segment with a parameter."""
    patterns: list[tuple[int, PathPattern]] = field(default_factory=list)


class PathIndex:
    """A trie that narrows `patterns` to the few that can match a path."""

    def __init__(self, patterns: Iterable[PathPattern]) -> None:
        self._root, self._depth = _Node(), 0
        for index, pattern in enumerate(patterns):
            node, segments = self._root, pattern.text.split("/")[1:]
            self._depth = max(self._depth, len(segments))
            for segment in segments:
                if _MAY_SPAN_SEGMENTS.search(segment):
                    break
                node = node.children.setdefault(None if "{" in segment else segment, _Node())
            node.patterns.append((index, pattern))

    def find_matches(self, path: str) -> list[int]:
        """Return the indexes of the patterns that match `path`."""
        nodes, candidates = [self._root], self._root.patterns
        for segment in path.split("/", self._depth + 1)[1:]:
            parents, nodes = nodes, []
            for parent in parents:
                for child_key in segment, None:
                    if node := parent.children.get(child_key):
                        nodes.append(node)
                        if node.patterns:
                            candidates = candidates + node.patterns
        return [index for index, pattern in candidates if pattern.match(path)]


def get_route_path(scope: Scope, root_path: str | None = None) -> str:
    """Return the path that the router matches: below `root_path` or, if `None`, the scope's."""
    path: str = scope["path"]
    root = scope.get("root_path") if root_path is None else root_path
    if root and path.startswith(root) and path[len(root) : len(root) + 1] in "/":
        return path[len(root) :] or "/"
    return path
