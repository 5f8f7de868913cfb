"""Structural rules for the package that import-linter cannot express, checked on the AST."""

import ast
from functools import cache
from importlib.util import resolve_name
from inspect import isabstract
from pathlib import Path, PurePosixPath

import pytest

import ratelimit_asgi
from ratelimit_asgi import algorithms

PACKAGE_DIRECTORY = Path(ratelimit_asgi.__file__).parent
CONCRETE_ALGORITHM_NAMES = {
    name
    for name, value in vars(algorithms).items()
    if isinstance(value, type) and issubclass(value, algorithms.Algorithm) and not isabstract(value)
}
CORE_INTERNAL_MODULES = {
    f"ratelimit_asgi.core.{name}"
    for name in ("backend", "bans", "refusal_cache", "slot_lease", "waiter")
}


def get_name(node):
    """Return the last identifier of a name, an attribute or an imported name, or else ""."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
            return name
    return ""


def resolve_imports(node, path):
    """Return the absolute dotted names that `node`, in the file `path`, imports."""
    match node:
        case ast.Import(names=aliases):
            return {alias.name for alias in aliases}
        case ast.ImportFrom(module=module, names=aliases, level=level):
            package = ".".join(("ratelimit_asgi", *PurePosixPath(path).parent.parts))
            module = resolve_name("." * level + (module or ""), package)
            return {module, *[f"{module}.{alias.name}" for alias in aliases]}
    return set()


def is_algorithm_class_test(node, path):
    def is_type_expression(operand):
        is_type_call = isinstance(operand, ast.Call) and get_name(operand.func) == "type"
        return is_type_call or get_name(operand) == "__class__"

    match node:
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            tested_node = classes
        case ast.Compare() if any(map(is_type_expression, [node.left, *node.comparators])):
            tested_node = node
        case ast.MatchClass(cls=tested_node) | ast.MatchValue(value=tested_node):
            pass
        case _:
            return False
    return any(get_name(child) in CONCRETE_ALGORITHM_NAMES for child in ast.walk(tested_node))


def is_literal_outcome_index(node, path):
    match node:
        case ast.Subscript(
            value=value, slice=ast.Constant(int()) | ast.UnaryOp(operand=ast.Constant(int()))
        ):
            if isinstance(value, ast.Subscript):
                return get_name(value.value).lower().endswith("outcomes")
            return get_name(value).lower().endswith("outcome")
    return False


def is_interpreter_inspection(node, path):
    return get_name(node) == "getrefcount" or bool(resolve_imports(node, path) & {"gc", "dis"})


def is_frame_access(node, path):
    return get_name(node) in {"_getframe", "_current_frames"}


def is_fork_hook(node, path):
    return get_name(node) == "register_at_fork"


def is_core_internal_import(node, path):
    return bool(resolve_imports(node, path) & CORE_INTERNAL_MODULES)


def is_private_engine_access(node, path):
    match node:
        case ast.Attribute(value=value, attr=attribute) if attribute.startswith("_"):
            return get_name(value).lower().endswith("engine")
    return False


EXEMPT_PATHS = {
    is_algorithm_class_test: ("algorithms/",),
    is_literal_outcome_index: (),
    is_interpreter_inspection: (),
    is_frame_access: ("_support/introspection.py",),
    is_fork_hook: ("_support/fork.py",),
    is_core_internal_import: ("core/",),
    is_private_engine_access: ("core/",),
}
"""Maps each predicate for a forbidden construct to the path prefixes that may contain it."""


def find_violations(predicate, tree, path):
    """Return "path:line: source" for each node of `tree` that `predicate` forbids in `path`."""
    if path.startswith(EXEMPT_PATHS[predicate]):
        return []
    nodes = [node for node in ast.walk(tree) if predicate(node, path)]
    return [f"{path}:{node.lineno}: {ast.unparse(node)}" for node in nodes]


@cache
def parse_package():
    """Return the AST of each module, by its path relative to the package."""
    return {
        path.relative_to(PACKAGE_DIRECTORY).as_posix(): ast.parse(path.read_bytes())
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    }


@pytest.mark.parametrize("predicate", EXEMPT_PATHS)
def test_package_has_no_forbidden_construct(predicate):
    trees = parse_package()
    assert "core/engine.py" in trees
    violations = [
        violation
        for path, tree in trees.items()
        for violation in find_violations(predicate, tree, path)
    ]
    assert not violations, "\n".join(violations)


@pytest.mark.parametrize(
    ("predicate", "source"),
    [
        (is_algorithm_class_test, "isinstance(limit, Concurrency)"),
        (is_algorithm_class_test, "isinstance(limit, str | algorithms.Quota)"),
        (is_algorithm_class_test, "issubclass(limit_class, (str, Ban))"),
        (is_algorithm_class_test, "type(limit) is LeakyBucket"),
        (is_algorithm_class_test, "limit.__class__ in (FixedWindow, SlidingLog)"),
        (is_algorithm_class_test, "match limit:\n    case TokenBucket(): ..."),
        (is_algorithm_class_test, "match type(limit):\n    case algorithms.Quota: ..."),
        (is_literal_outcome_index, "outcome[0]"),
        (is_literal_outcome_index, "self.last_outcome[-1]"),
        (is_literal_outcome_index, "result.outcomes[index][5]"),
        (is_interpreter_inspection, "import os, gc"),
        (is_interpreter_inspection, "lazy from dis import get_instructions"),
        (is_interpreter_inspection, "sys.getrefcount(value)"),
        (is_frame_access, "sys._getframe(1)"),
        (is_frame_access, "from sys import _current_frames"),
        (is_fork_hook, "os.register_at_fork(after_in_child=reset)"),
        (is_core_internal_import, "import ratelimit_asgi.core.backend"),
        (is_core_internal_import, "from ratelimit_asgi.core import bans"),
        (is_core_internal_import, "from ..core.waiter import Waiter"),
        (is_private_engine_access, "limiter.engine._backend"),
        (is_private_engine_access, "self._engine._settings.prefix"),
    ],
)
def test_forbidden_construct_is_reported_with_its_line_number(predicate, source):
    source = f"import os\n{source}"
    [violation] = find_violations(predicate, ast.parse(source), "asgi/sample.py")
    assert violation.startswith(f"asgi/sample.py:{len(source.splitlines())}: ")


@pytest.mark.parametrize(
    ("predicate", "path", "source"),
    [
        (is_algorithm_class_test, "algorithms/text.py", "isinstance(limit, Concurrency)"),
        (is_algorithm_class_test, "limiter.py", "isinstance(Ban('1 second'), Algorithm)"),
        (is_literal_outcome_index, "core/result.py", "outcomes[0][WAIT]"),
        (is_core_internal_import, "limiter.py", "from .core.engine import Engine"),
        (is_private_engine_access, "asgi/enforcer.py", "self._engine.run_check(check, keys)"),
    ],
)
def test_permitted_construct_is_not_reported(predicate, path, source):
    assert find_violations(predicate, ast.parse(source), path) == []
