"""Sorts out the set-up that only some tasks can meet: a seed, a plot's style, a table's display.

A task shows whether it has drawn a number or read such an option. If it hasn't, its narrow key
leaves out the statements that set those.
"""

import ast
import re
from collections.abc import Collection, Iterator

from stepwell.fingerprint.code.effects import Effect, callees, uses_arguments
from stepwell.fingerprint.code.syntax import spine
from stepwell.libraries import all_facts

SEEDS = "<seeds>"
_STANDARD = ((SEEDS, r"random\.seed|os\.environ\['PYTHONHASHSEED'"),)
_CONVERSIONS = ("builtins.str", "builtins.int")


def style_names() -> set[str]:
    return {name for name, _ in (*_STANDARD, *all_facts("styles"))}


def without_styles(effects: list[Effect], unused: Collection[str]) -> list[Effect]:
    """Leave out the statements that set nothing but the `unused` styles."""
    patterns = [each for name, each in (*_STANDARD, *all_facts("styles")) if name in unused]
    pattern = "|".join(patterns) or "(?!)"

    def is_unused(effect: Effect) -> bool:
        names = list(_library_uses(effect))
        return bool(names) and all(re.match(pattern, name) for name in names)

    kept: list[Effect] = []
    for top, *inner in _by_statement(effects):
        rest = [each for each in inner if not is_unused(each)]
        if not inner:
            kept += [] if is_unused(top) else [top]
        elif rest == inner or any(_library_uses(top)) or any(map(_needs_caller, rest)):
            kept += top, *inner
        else:  # What is left of the function is the same whatever it is called with.
            kept += (
                rest if any(each.statement is not each.scope.definition for each in rest) else []
            )
    return kept


def _needs_caller(effect: Effect) -> bool:
    return effect.statement is not effect.scope.definition and uses_arguments(effect)


def _by_statement(effects: list[Effect]) -> list[list[Effect]]:
    """Group each top-level statement with the effects of the functions that it calls."""
    groups: list[list[Effect]] = []
    for effect in effects:
        if effect.scope.parent is None or not groups:
            groups.append([])
        groups[-1].append(effect)
    return groups


def _library_uses(effect: Effect) -> Iterator[str]:
    """Spell each call and assignment of a statement with its first text, as in `f['option'`.

    An unknown one has a name that no pattern matches, and a call of the project has none.
    """
    scope, statement, listed = effect
    if statement is scope.definition or not isinstance(statement.node, ast.Expr | ast.Assign):
        yield from ["?"] * (statement is not scope.definition)
        return
    targets = getattr(statement.node, "targets", [])
    for node in (*statement.calls, *targets):
        first = getattr(node, "slice", None) or next(iter(getattr(node, "args", ())), None)
        text = f"[{first.value!r}" if isinstance(first, ast.Constant) else ""
        # `set_option` takes any number of pairs.
        text = "" if len(getattr(node, "args", ())) > 2 else text
        found = [".".join(each.library) for each in callees(scope, spine(node))]
        if spine(node) not in listed:
            yield from (
                f"{name or '?'}{text}" for name in found or ["?"] if name not in _CONVERSIONS
            )
