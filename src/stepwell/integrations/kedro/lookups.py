"""This module finds in the source which parts of a value a hook or a node looks up.

Only those parts need to count, so a change to another parameter runs nothing. Wherever the source
leaves a doubt, the whole value counts.
"""

import ast
import inspect
import linecache
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import FrameType, UnionType
from typing import Any

from stepwell.authoring.signatures import signature_of


class AttributeKey(str):
    """This key of a route is an attribute's name, as in `x.name`, and not an index."""


Route = tuple[object, ...]  # Its keys lead from a value down to a part of it.
WHOLE: list[Route] = [()]

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_SEES_LOCALS = ("locals", "vars", "eval", "exec")
_REPORTS = re.compile(
    r"print|(mlflow|wandb)\..*|.*\.(debug|info|warn|warning|error|exception|critical|log_params?)"
)


def routes_of_result(frame: FrameType) -> list[Route]:
    """Find the parts that a frame uses of what it is now getting.

    That is the value of `x.params`, `x[key]`, `x.get(key)` or `x.load(key)`.
    """
    source = _source(frame.f_code.co_filename)
    _, line, _, column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    found = [
        node
        for node in source.parents
        if isinstance(node, ast.expr) and (node.end_lineno, node.end_col_offset) == (line, column)
        if _is_access(node)
    ]
    return list(source.routes(found[0], frame.f_globals, ())) if len(found) == 1 else WHOLE


def routes_of_argument(function: Any, name: str, seen: tuple[ast.AST, ...] = ()) -> list[Route]:
    """Find the parts that a function uses of one of its arguments."""
    if not (found := _definition_of(function)):
        return WHOLE
    source, definition = found
    return list(source.routes_of_local(definition, name, function.__globals__, seen))


def _definition_of(function: Any) -> tuple["_SourceTree", ast.AST] | None:
    """Find the `def` of a plain function, and the syntax of its file."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return None
    code = function.__code__
    source = _source(code.co_filename)
    definition = source.functions.get((code.co_name, code.co_firstlineno))
    return (source, definition) if definition else None


def _is_access(node: ast.AST) -> bool:
    match node:
        case ast.Subscript() | ast.Attribute(attr="params"):
            return True
        case ast.Call(func=ast.Attribute(attr="get" | "load")):
            return True
    return False


class _SourceTree:
    """The syntax of one file, in which a value can be followed from one use to the next."""

    def __init__(self, tree: ast.AST) -> None:
        self.parents = {c: each for each in ast.walk(tree) for c in ast.iter_child_nodes(each)}
        # It has each `def` by its name and its first line, which may be a decorator's.
        self.functions = {
            (node.name, min(each.lineno for each in (node, *node.decorator_list))): node
            for node in self.parents
            if isinstance(node, _Function)
        }

    def routes_of_local(
        self, function: ast.AST, name: str, names: dict[str, Any], seen: tuple[ast.AST, ...]
    ) -> Iterator[Route]:
        words = [each for each in ast.walk(function) if isinstance(each, ast.Name)]
        escapes = any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(function))
        if escapes or any(word.id in (*_SEES_LOCALS, "super") for word in words):
            yield ()
        for word in words:
            if word.id == name:
                yield from self.routes(word, names, seen)

    def routes(
        self, use: ast.expr, names: dict[str, Any], seen: tuple[ast.AST, ...]
    ) -> Iterator[Route]:
        is_stored = isinstance(getattr(use, "ctx", None), ast.Store | ast.Del)
        parent = self.parents[use]
        if use in seen or (is_stored and isinstance(parent, ast.AugAssign)):
            yield ()
            return
        if is_stored or _only_reports(self._around(use, ast.stmt)):
            return
        seen = (*seen, use)
        if step := self._step(use):
            yield from ((step[0], *rest) for rest in self.routes(step[1], names, seen))
            return
        match parent:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                scope = self._around(use, _Function | ast.ClassDef | ast.Module)
                if isinstance(scope, _Function):
                    yield from self.routes_of_local(scope, name, names, seen)
                    return
            case ast.Call(func=ast.Name(id=name), args=given) if use in given:
                helper, position = names.get(name), given.index(use)
                is_plain = not any(isinstance(each, ast.Starred) for each in given)
                if is_plain and inspect.isfunction(helper):
                    code = helper.__code__
                    if position < code.co_argcount:
                        yield from routes_of_argument(helper, code.co_varnames[position], seen)
                        return
        yield ()

    def _step(self, use: ast.expr) -> tuple[object, ast.expr] | None:
        """For `use[key]`, `use.get(key)` and `use.name`, return the key and that expression."""
        match parent := self.parents[use]:
            case ast.Subscript(slice=ast.Constant(value=key) as given) if given is not use:
                return key, parent
            case ast.Attribute(attr=name):
                match call := self.parents[parent]:
                    case ast.Call(args=[ast.Constant(value=key), *_]):
                        if name == "get" and call.func is parent:
                            return key, call
                return AttributeKey(name), parent
        return None

    def _around(self, node: ast.AST, kind: type[ast.AST] | UnionType) -> ast.AST:
        while not isinstance(node, kind):
            node = self.parents[node]
        return node


def _only_reports(statement: ast.AST) -> bool:
    """Tell whether a statement only logs or checks, which changes nothing that a node sees."""
    if any(isinstance(each, ast.NamedExpr) for each in ast.walk(statement)):
        return False
    match statement:
        case ast.Expr(value=ast.Call(func=called)):
            return bool(_REPORTS.fullmatch(ast.unparse(called)))
        case ast.If(body=body, orelse=otherwise) | ast.For(body=body, orelse=otherwise):
            return all(map(_only_reports, body + otherwise))
    return isinstance(statement, ast.Assert | ast.Raise)


@cache
def _source(file: str) -> _SourceTree:
    try:
        return _SourceTree(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return _SourceTree(ast.parse(""))


def parameter_of(node: Any, name: str, catalog: Any) -> object:
    """Give a parameter as a node's argument, with sorted keys unless the node sees their order."""
    value = catalog.load(name) if not hasattr(catalog[name], "_data") else catalog[name]._data
    if type(value) is not dict or not (found := _definition_of(node.func)):
        return value
    source, definition = found
    args, kwargs = node._process_inputs_for_bind(node._inputs)
    given = signature_of(node.func).bind(*args, **kwargs).arguments
    names = {parameter for parameter, each in given.items() if each == name}
    words = [each for each in ast.walk(definition) if isinstance(each, ast.Name)]
    is_gathered = any(not isinstance(each, str) for each in given.values())
    if is_gathered or any(word.id in _SEES_LOCALS for word in words):
        return value
    return _sorted_where_unseen(value, [word for word in words if word.id in names], source.parents)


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
    """For `p[key]`, `p.get(key)` and `key in p`, return the key and what gives its value."""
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
