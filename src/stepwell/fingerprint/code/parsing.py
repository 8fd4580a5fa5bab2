"""Shows from syntax that an opened file only goes to a parser, and which entries are read of it.

with open("params.yaml") as file:
    rate = yaml.safe_load(file)["train"]["rate"]
"""

import ast
import io
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

from stepwell.fingerprint.code.entries import Path, Scope
from stepwell.fingerprint.code.syntax import Function, imports_of, plain_chain
from stepwell.libraries import all_facts

# Each function comes with the one that gives the same entries for a stream of bytes.
_STANDARD = (
    ("json.load json.loads", "json.load"),
    ("tomllib.load tomllib.loads toml.load toml.loads", "tomllib.load"),
)
_READS = ("read", "read_text", "read_bytes")
# A call has its file, the line and the column of its end, and whether the file is the main script.
Call = Sequence[Any]


def parse(parser: str, data: bytes) -> object:
    """Parse a config. It raises whatever that parser does."""
    module, *members = parser.split(".")
    function: Any = import_module(module)
    for name in members:
        function = getattr(function, name)
    return function(io.BytesIO(data))


class ParsingSource:
    """This is the syntax of one file that opens configs."""

    def __init__(self, text: bytes) -> None:
        self._tree = ast.parse(text)
        self._whole = Scope(self._tree)

    @cached_property
    def _binders(self) -> dict[str, list[Any]]:
        """Each name has all that binds it: a function, an import's dotted name, or None."""
        found: dict[str, list[Any]] = {}
        for node in ast.walk(self._tree):
            for name, each in imports_of(node):
                dotted = name if each.top_only else f"{each.module}.{each.name}".strip(".")
                found.setdefault(name, []).append("." * each.level + dotted)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                found.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.arg):
                found.setdefault(node.arg, []).append(None)
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                found.setdefault(node.id, []).append(None)
        return found

    def call_at(self, line: int, column: int) -> ast.Call | None:
        calls = (each for each in self._whole.parents if isinstance(each, ast.Call))
        return next((e for e in calls if (e.end_lineno, e.end_col_offset) == (line, column)), None)

    def calls_directly(self, call: ast.Call, function: str) -> bool:
        """Tell whether a call names this function, and no cache or the like has its name."""
        chain = plain_chain(call.func)
        return chain[-1:] == (function,) and None not in self._binders.get(chain[0], ())

    def parsed_by(self, opening: ast.Call) -> tuple[str, ast.Call] | None:
        """Return the parser to which a call's file goes and the call of that, if it has one use."""
        if self._dotted(opening.func) in _path_parsers():
            return _path_parsers()[self._dotted(opening.func)], opening
        chain = plain_chain(opening.func)
        is_builtin = chain == ("open",) and "open" not in self._binders
        if not (is_builtin or getattr(opening.func, "attr", "") in ("open", *_READS[1:])):
            return None
        node = self._only_use(opening)
        parents = self._whole.parents
        if node and getattr(parents[node], "attr", "") == "read":
            node = parents[parents[node]]
            node = node if isinstance(node, ast.Call) and not node.args else None
        call = node and parents[node]
        if not isinstance(call, ast.Call) or call.args[:1] != [node]:
            return None
        # An option may change what the text means, unless it names one of the usual loaders.
        options = [*call.args[1:], *(each.value for each in call.keywords)]
        dotted = self._dotted(call.func)
        is_usual = all(self._dotted(each) in _parsers() for each in options)
        return (_parsers()[dotted], call) if dotted in _parsers() and is_usual else None

    def _only_use(self, opening: ast.Call) -> ast.AST | None:
        """Return the expression in which an open file is used, if `with` gives it a name."""
        item = self._whole.parents[opening]
        if not isinstance(item, ast.withitem):
            return opening
        name, block = getattr(item.optional_vars, "id", None), self._whole.parents[item]
        uses = [
            e
            for e in ast.walk(block)
            if getattr(e, "id", "") == name and e is not item.optional_vars
        ]
        return uses[0] if len(uses) == 1 else None

    def _dotted(self, node: ast.expr) -> str:
        chain = plain_chain(node)
        bound = set(map(str, self._binders.get(chain[0], ()))) if chain else set()
        return ".".join([bound.pop(), *chain[1:]]) if len(bound) == 1 else ""

    def _function(self, name: str) -> ast.FunctionDef | None:
        """Return the plain top-level function that a name always stands for."""
        match self._binders.get(name):
            case [ast.FunctionDef(decorator_list=[]) as node] if node in self._tree.body:
                return node
        return None

    def _scope(self, node: Function | ast.Module, **options: Any) -> Scope:
        def callee(expression: ast.expr) -> Scope | None:
            function = self._function(getattr(expression, "id", ""))
            return self._scope(function) if function else None

        return Scope(node, callee, **options)

    def entries(
        self, value: ast.Call, is_main: bool, returned: Callable[[str], set[Path]]
    ) -> set[Path]:
        """Return what is read of a call's value. `returned` has that for a named function's."""
        around: list[Any] = [value]
        while around[-1] in self._whole.parents:
            around.append(self._whole.parents[around[-1]])
        functions = [each for each in around if isinstance(each, Function)]
        if not functions:  # Other modules can use the globals of any but the main script.
            return self._scope(self._tree, keeps_names=is_main).of_value(value)
        outer: Any = functions[-1]
        is_plain = len(functions) == 1 and self._function(getattr(outer, "name", "")) is outer
        inner = [e for e in ast.walk(outer) if isinstance(e, Function | ast.Yield | ast.YieldFrom)]
        gives = (lambda: returned(outer.name)) if is_plain and inner == [outer] else None
        return self._scope(outer, returned=gives).of_value(value)


def entries_parsed(
    calls: Sequence[Call], source: Callable[[str], ParsingSource]
) -> tuple[str, set[Path]] | None:
    """Return the parser and the entries that are read, for a file that these calls have opened."""

    def read(depth: int, call: ast.Call) -> set[Path]:
        def returned(function: str) -> set[Path]:
            outer = located[depth + 1] if depth + 1 < len(calls) else None
            is_direct = outer and source(calls[depth + 1][0]).calls_directly(outer, function)
            return read(depth + 1, outer) if outer and is_direct else {()}

        return source(calls[depth][0]).entries(call, calls[depth][3], returned)

    located = [source(file).call_at(line, column) for file, line, column, _ in calls]
    if not (located and located[0] and (found := source(calls[0][0]).parsed_by(located[0]))):
        return None
    return found[0], read(0, found[1])


def _parsers() -> dict[str, str]:
    listed = (*_STANDARD, *all_facts("parsers"))
    return {name: parser for names, parser in listed for name in names.split()}


def _path_parsers() -> dict[str, str]:
    return {name: name for name in all_facts("file_parsers")}
