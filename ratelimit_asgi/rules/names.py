"""Derives the default names of rules. They are part of stored keys, so they must never change."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ratelimit_asgi.stores.steps import compute_digest

from .rule import Dependency, Provider, Rule


def assign_names(
    located_rules: Sequence[tuple[Rule, str]], used_names: Counter[str]
) -> list[tuple[str, ...]]:
    """Return the names for each pair of a rule and its location, such as "GET /items".

    A rule has one name per constant limit, or one for all the limits that its function returns.
    Default names are added to `used_names`, and one that is already there gains a number.
    """
    rules = [rule for rule, _ in located_rules]
    names: list[tuple[str, ...]] = [()] * len(rules)
    # The numbering must not depend on the order in which the rules are written.
    for index in sorted(range(len(rules)), key=lambda index: _build_sort_key(rules[index])):
        rule, location = located_rules[index]
        for label in [limit.label for limit in rule.limits] or ["by plan"]:
            name = f"{location} {label}{_build_function_suffix(rule)}"
            used_names[name] += rule.name is None
            number = used_names[name]
            names[index] += (rule.name or (name if number == 1 else f"{name} #{number}"),)
    return names


def build_middleware_location(rule: Rule, mount_label: str) -> str:
    """Return the location of a middleware's `rule`. `mount_label` is empty for the root app."""
    methods = ",".join(sorted(rule.methods or ()))
    path = rule.path.text if rule.path else ""
    return " ".join(filter(None, [f"app{mount_label}", methods, path]))


def _build_function_suffix(rule: Rule) -> str:
    """Return the digest that distinguishes rules that differ only in their functions."""
    names = []
    for function in _list_functions(rule.key_provider, rule.limit_provider, rule.when):
        unwrapped = getattr(function, "func", function)
        names.append(getattr(unwrapped, "__qualname__", type(unwrapped).__qualname__))
    return f" ~{compute_digest(' '.join(names).encode(), 3)}" if names else ""


def _build_sort_key(rule: Rule) -> str:
    cost = rule.cost if rule.cost_provider is None else None
    fields: list[object] = [rule.shadow, rule.metered, cost, rule.ban]
    providers = rule.cost_provider, rule.key_provider, rule.limit_provider, rule.when
    for function in *_list_functions(*providers), rule.count_if:
        values = _list_defining_values(function)
        fields.append([value for value in values if isinstance(value, str | int | bytes)])
    return repr([*fields, rule.limits or None])


def _list_functions(*providers: Provider | None) -> list[object]:
    return [
        provider.depends.dependency if isinstance(provider, Dependency) else provider
        for provider in providers
        if provider is not None
    ]


def _list_defining_values(function: object) -> list[object]:
    """Return the code and bound values that distinguish two lambdas, or two closures."""
    if isinstance(function, partial):
        return [*_list_defining_values(function.func), *function.args, *function.keywords.values()]
    values = [*getattr(getattr(function, "__self__", function), "__dict__", {}).values()]
    if code := getattr(function, "__code__", None):
        defaults = getattr(function, "__defaults__", None) or ()
        values += [*code.co_names, *code.co_consts, code.co_code, *defaults]
        with suppress(ValueError):  # A variable in the closure is not assigned yet.
            values += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return values
