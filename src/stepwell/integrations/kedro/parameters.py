"""Parameters as arguments. The order of a mapping's keys counts only if the node can see it."""

import ast
import inspect
import textwrap
from typing import Any

from stepwell.authoring.annotations import signature_of


def parameter_of(node: Any, name: str, catalog: Any) -> object:
    value = catalog.load(name) if not hasattr(catalog[name], "_data") else catalog[name]._data
    if type(value) is not dict or (found := _uses(node, name)) is None:
        return value
    return _sorted_where_unseen(value, *found)


def _uses(node: Any, dataset: str) -> tuple[list[ast.AST], dict[ast.AST, ast.AST]] | None:
    """Where the node's function uses that input, and the parent of each piece of syntax."""
    function = node.func
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return None
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef) or function.__name__ == "<lambda>":
        return None
    args, kwargs = node._process_inputs_for_bind(node._inputs)
    given = signature_of(function).bind(*args, **kwargs).arguments
    names = {name for name, each in given.items() if each == dataset}
    words = [each for each in ast.walk(definition) if isinstance(each, ast.Name)]
    is_gathered = any(not isinstance(each, str) for each in given.values())
    if is_gathered or any(word.id in ("locals", "vars", "eval", "exec") for word in words):
        return None
    parents = {child: each for each in ast.walk(definition) for child in ast.iter_child_nodes(each)}
    return [word for word in words if word.id in names], parents


def _sorted_where_unseen(value: Any, uses: list[ast.AST], parents: dict[ast.AST, ast.AST]) -> Any:
    if type(value) is not dict:
        return value
    lookups = [_lookup(use, parents) for use in uses]
    if None in lookups:
        return value

    def uses_of(key: object) -> list[ast.AST]:
        return [
            found
            for wanted, found in filter(None, lookups)
            if found and (not isinstance(wanted, ast.Constant) or wanted.value == key)
        ]

    return {
        key: _sorted_where_unseen(value[key], uses_of(key), parents)
        for key in sorted(value, key=repr)
    }


def _lookup(use: ast.AST, parents: dict[ast.AST, ast.AST]) -> tuple[ast.AST, ast.AST | None] | None:
    """For `p[key]`, `p.get(key)` and `key in p`: the key, and what stands for its value."""
    parent = parents[use]
    match parent:
        case ast.Subscript(value=value, slice=key) if value is use:
            return key, parent
        case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()]) if key is not use:
            return key, None
        case ast.Attribute(attr="get"):
            match parents[parent]:
                case ast.Call(func=called, args=[key, *_]) as call if called is parent:
                    return key, call
    return None
