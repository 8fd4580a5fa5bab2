"""One parsed source text, and the check that live code really came from it."""

import __future__

import ast
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from types import CodeType

from stepwell.fingerprint.code.bytecode import bytecode_digest
from stepwell.fingerprint.code.syntax import (
    Definition,
    Function,
    Normaliser,
    imports_of,
)
from stepwell.fingerprint.values.functions import nested_code


class ParsedSource:
    """A file or a notebook cell. Raises SyntaxError or ValueError if it isn't Python."""

    def __init__(self, text: str, filename: str, imported: CodeType | None = None) -> None:
        self.filename = filename
        self.text = text
        self._imported = imported
        tree = _compile(text, filename, ast.PyCF_ONLY_AST)
        assert isinstance(tree, ast.Module)
        self.body = tree.body
        self._stepwell_names = {"sw", "stepwell"}
        self._definitions: dict[str, list[Definition]] = defaultdict(list)
        self._index(tree, "")
        self.reader = Normaliser(self._stepwell_names)
        self._digests: dict[ast.AST, str] = {}
        self._cell_code: dict[int, list[CodeType]] = {}

    @cached_property
    def code(self) -> CodeType:
        """The compiled text. Raises SyntaxError for what only the compiler can see."""
        code = self._imported or _compile(self.text, self.filename)
        assert isinstance(code, CodeType)
        return code

    def definitions(self, qualname: str) -> list[Definition]:
        return self._definitions.get(qualname, [])

    def compiled(self, qualname: str) -> list[CodeType]:
        return self._compiled.get(qualname, [])

    def function(self, code: CodeType) -> Function | None:
        """The syntax that compiles to this code, or None if the text says something else."""
        candidates = self.compiled(code.co_qualname)
        if code not in candidates:
            candidates = [*candidates, *self._compiled_as_cell(code)]
        if code in candidates:
            return self._node(code)
        # Lines may have moved since the import, with the function itself unchanged.
        digest = bytecode_digest(code)
        twins = (each for each in candidates if bytecode_digest(each) == digest)
        return next(map(self._node, twins), None)

    def function_digest(self, node: Function) -> str:
        if node not in self._digests:
            self._digests[node] = self.reader.function_digest(node)
        return self._digests[node]

    def excerpt(self, node: ast.AST) -> str:
        last = getattr(node, "end_lineno", 0)
        return textwrap.dedent("\n".join(self._lines[_first_line(node) - 1 : last])) + "\n"

    @cached_property
    def _lines(self) -> list[str]:
        return re.split(r"\r\n?|\n", self.text)

    @cached_property
    def _compiled(self) -> dict[str, list[CodeType]]:
        found = defaultdict(list)
        try:
            for code in nested_code(self.code):
                found[code.co_qualname].append(code)
        except SyntaxError:
            return {}
        return found

    @cached_property
    def _lambdas(self) -> list[ast.Lambda]:
        tree = ast.Module(self.body, [])
        return [node for node in ast.walk(tree) if isinstance(node, ast.Lambda)]

    def _compiled_as_cell(self, code: CodeType) -> Iterator[CodeType]:
        """IPython compiles statement by statement, with the future imports of earlier cells."""
        flags = code.co_flags & __future__.annotations.compiler_flag
        if flags not in self._cell_code:
            found = self._cell_code.setdefault(flags, [])
            for node in self.body:
                try:
                    compiled = _compile(ast.Module([node], []), self.filename, flags)
                except SyntaxError:
                    continue
                assert isinstance(compiled, CodeType)
                found += nested_code(compiled)
        return (each for each in self._cell_code[flags] if each.co_qualname == code.co_qualname)

    def _node(self, code: CodeType) -> Function | None:
        if code.co_name == "<lambda>":
            return self._lambda(code)
        for node in self.definitions(code.co_qualname):
            if _first_line(node) == code.co_firstlineno and not isinstance(node, ast.ClassDef):
                return node
        return None

    def _lambda(self, code: CodeType) -> ast.Lambda | None:
        on_line = [node for node in self._lambdas if node.lineno == code.co_firstlineno]
        if len(on_line) == 1:
            return on_line[0]
        spans = [
            ((line, column), (end, end_column))
            for line, end, column, end_column in code.co_positions()
            if line and end and column is not None and end_column
        ]
        around = [node for node in on_line if all(_contains(node, *span) for span in spans)]
        # The innermost one whose body holds the code; the walk lists outer ones first.
        return around[-1] if spans and around else None

    def _index(self, node: ast.AST, prefix: str) -> None:
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            for each in getattr(node, field, ()):
                inner = prefix
                if isinstance(each, Definition):
                    self._definitions[prefix + each.name].append(each)
                    is_class = isinstance(each, ast.ClassDef)
                    inner = prefix + each.name + ("." if is_class else ".<locals>.")
                elif isinstance(each, ast.Import | ast.ImportFrom):
                    self._stepwell_names.update(
                        name
                        for name, taken in imports_of(each)
                        if taken.module.partition(".")[0] == "stepwell"
                    )
                if hasattr(each, "body") or isinstance(each, ast.Match):
                    self._index(each, inner)


def _compile(source: str | ast.Module, filename: str, flags: int = 0) -> object:
    # The import has shown this text's warnings, or will.
    with warnings.catch_warnings(action="ignore"):
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return compile(source, filename, "exec", flags, dont_inherit=True)


def _first_line(node: ast.AST) -> int:
    return min(getattr(each, "lineno", 1) for each in (node, *getattr(node, "decorator_list", ())))


def _contains(node: ast.Lambda, start: tuple[int, int], end: tuple[int, int]) -> bool:
    body = node.body
    last = (body.end_lineno or 0, body.end_col_offset or 0)
    return (body.lineno, body.col_offset) <= start and end <= last
