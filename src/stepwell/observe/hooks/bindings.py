"""This module finds, in the syntax of one file, where a variable gets its value and who uses it."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_BLOCKS = ("body", "orelse", "finalbody")


class Source:
    """This is the syntax of one file, with a way up from each node.

    A variable is a name, or an attribute, which goes by its own name whatever object has it.
    """

    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self.parents: dict[ast.AST, Any] = {}
        self._named: dict[str, list[Any]] = {}
        for node in ast.walk(self.tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            self._named.setdefault(name_of(node), []).append(node)

    def around(self, node: ast.AST) -> Iterator[Any]:
        while node in self.parents:
            yield (node := self.parents[node])

    def function_of(self, node: ast.AST) -> ast.AST:
        return next((each for each in self.around(node) if isinstance(each, _FUNCTIONS)), self.tree)

    def scope_of(self, variable: ast.AST) -> ast.AST:
        """Return the function that a name is local to. Anything else belongs to the file."""
        name = name_of(variable)
        binders = {self.function_of(each) for each in self.named(name) if not is_load(each)}
        for function in () if name.startswith(".") else self.around(variable):
            if function in binders and function is not self.tree:
                outer = [e for e in ast.walk(function) if isinstance(e, ast.Global | ast.Nonlocal)]
                return self.tree if any(name in each.names for each in outer) else function
        return self.tree

    def named(self, name: str) -> list[Any]:
        return self._named.get(name, []) if name else []

    def namesakes(self, variable: ast.AST) -> list[Any]:
        """List the nodes that bind or use the same variable, in the order of the text."""
        scope = self.scope_of(variable)
        inside = (e for e in self.named(name_of(variable)) if scope in self.around(e))
        return sorted((each for each in inside if self.scope_of(each) is scope), key=_start)

    def bindings(self, use: ast.AST) -> list[Any]:
        """List the nodes that may have given a variable the value that this use finds."""
        found = [each for each in self.namesakes(use) if not is_load(each)]
        if not isinstance(use, ast.Name) or self.scope_of(use) is not self.function_of(use):
            return found
        certain = [each for each in found if self._always_precedes(each, use)]
        if not certain:
            return found
        # A loop brings the bindings below the use round to it, unless the certain one is inside.
        loops = [each for each in self.around(use) if isinstance(each, ast.For | ast.While)]
        loops = [each for each in loops if each not in self.around(certain[-1])]
        later = found[found.index(certain[-1]) :]
        end = max(map(_end, loops), default=_start(use))
        return [each for each in later if _end(self.statement_of(each)) <= end or self._heads(each)]

    def _heads(self, binding: ast.AST) -> bool:
        """Tell whether it is bound by a compound statement, whose end lies past its uses."""
        return hasattr(self.statement_of(binding), "body")

    def _always_precedes(self, binding: ast.AST, use: ast.AST) -> bool:
        statement = self.statement_of(binding)
        if not isinstance(statement, ast.Assign) or _start(use) < _end(statement):
            return False
        blocks = (getattr(self.parents[statement], name, ()) for name in _BLOCKS)
        block = next((each for each in blocks if statement in each), ())
        return any(each in block for each in self.around(use))

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.around(node) if isinstance(each, ast.stmt))

    def value_of(self, binding: ast.AST) -> ast.AST | None:
        """Return the expression that is assigned, or a parameter itself, or else None."""
        parent = self.parents[binding]
        if isinstance(binding, ast.arg):
            return binding
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return parent.value or ast.Constant(None)
        if isinstance(parent, ast.withitem):
            return parent.context_expr
        values = getattr(getattr(self.parents[parent], "value", None), "elts", ())
        return next((each for each in values if self.unpacked_to(each) is binding), None)

    def unpacked_to(self, node: ast.AST) -> ast.expr | None:
        """Return the target of a member in `a, b = x, y`."""
        members = self.parents[node]
        match self.parents.get(members), members:
            case ast.Assign([ast.Tuple(targets)]), ast.Tuple(values) if len(targets) == len(values):
                return next(t for t, value in zip(targets, values, strict=True) if value is node)
        return None


@cache
def text_of(file: str) -> str:
    """Return the source of a file, of a notebook's cell, or of `python -c`."""
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)]
    return "".join(linecache.getlines(file))


@cache
def source_of(file: str) -> Source:
    """Parse a file, or raise SyntaxError."""
    return Source(text_of(file))


def name_of(node: ast.AST) -> str:
    """Name a variable, with a dot in front if it is an attribute. Anything else has no name."""
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    return node.id if isinstance(node, ast.Name) else node.arg if type(node) is ast.arg else ""


def is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset
