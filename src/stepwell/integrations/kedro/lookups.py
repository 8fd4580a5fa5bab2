"""Which parts of a value some code looks up, by its source. When unsure, it is the whole."""

import ast
import inspect
import linecache
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import FrameType, UnionType
from typing import Any


class Attribute(str):
    """Among the keys of a route."""


Route = tuple[object, ...]  # from a value down to a part of it
WHOLE: list[Route] = [()]

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_REPORTS = re.compile(
    r"print|(mlflow|wandb)\..*|.*\.(debug|info|warn|warning|error|exception|critical|log_params?)"
)


def routes_of_result(frame: FrameType) -> list[Route]:
    """Into what the frame is getting from `x.params`, `x[key]`, `x.get(key)` or `x.load(key)`."""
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
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return WHOLE
    code = function.__code__
    source = _source(code.co_filename)
    for node in source.parents:
        if isinstance(node, _Function) and node.name == code.co_name:
            line = min(each.lineno for each in (node, *node.decorator_list))
            if line == code.co_firstlineno:
                return list(source.routes_of_local(node, name, function.__globals__, seen))
    return WHOLE


def _is_access(node: ast.AST) -> bool:
    match node:
        case ast.Subscript() | ast.Attribute(attr="params"):
            return True
        case ast.Call(func=ast.Attribute(attr="get" | "load")):
            return True
    return False


class _Source:
    def __init__(self, tree: ast.AST) -> None:
        self.parents = {c: each for each in ast.walk(tree) for c in ast.iter_child_nodes(each)}

    def routes_of_local(
        self, function: ast.AST, name: str, names: dict[str, Any], seen: tuple[ast.AST, ...]
    ) -> Iterator[Route]:
        words = [each for each in ast.walk(function) if isinstance(each, ast.Name)]
        escapes = any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(function))
        if escapes or any(word.id in ("locals", "vars", "eval", "exec", "super") for word in words):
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
        """For `use[key]`, `use.get(key)` and `use.name`: the key, and what stands for its value."""
        match parent := self.parents[use]:
            case ast.Subscript(slice=ast.Constant(value=key) as given) if given is not use:
                return key, parent
            case ast.Attribute(attr=name):
                match call := self.parents[parent]:
                    case ast.Call(args=[ast.Constant(value=key), *_]):
                        if name == "get" and call.func is parent:
                            return key, call
                return Attribute(name), parent
        return None

    def _around(self, node: ast.AST, kind: type[ast.AST] | UnionType) -> ast.AST:
        while not isinstance(node, kind):
            node = self.parents[node]
        return node


def _only_reports(statement: ast.AST) -> bool:
    """Logging and checking change nothing that a node could see."""
    if any(isinstance(each, ast.NamedExpr) for each in ast.walk(statement)):
        return False
    match statement:
        case ast.Expr(value=ast.Call(func=called)):
            return bool(_REPORTS.fullmatch(ast.unparse(called)))
        case ast.If(body=body, orelse=otherwise) | ast.For(body=body, orelse=otherwise):
            return all(map(_only_reports, body + otherwise))
    return isinstance(statement, ast.Assert | ast.Raise)


@cache
def _source(file: str) -> _Source:
    try:
        return _Source(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return _Source(ast.parse(""))
