"""The body of one function: its digest, its text, and all that it refers to."""

import ast
from types import CodeType

from stepwell.fingerprint.code.bytecode import bytecode_digest, references
from stepwell.fingerprint.code.facts import Facts, Kind
from stepwell.fingerprint.code.modules import Module
from stepwell.fingerprint.code.names import follow
from stepwell.fingerprint.code.parsed import ParsedSource
from stepwell.fingerprint.code.statements import Statement
from stepwell.fingerprint.code.syntax import Function
from stepwell.fingerprint.values.functions import nested_code


class Body:
    """Compiled code, with its syntax if the source still says what was compiled."""

    def __init__(self, module: Module, code: CodeType) -> None:
        self.module = module
        self.code = code
        self.part = module.part("code", code.co_qualname)
        self.source = module.modules.parse(code.co_filename)
        self.node: Function | None = self.source.function(code) if self.source else None

    @property
    def digest(self) -> str:
        if self.source and self.node:
            return self.source.function_digest(self.node)
        return bytecode_digest(self.code)

    @property
    def has_unique_name(self) -> bool:
        """Whether no other code can go by this name, as lambdas and redefinitions do."""
        if self.node is None or self.source is None or self.source is not self.module.source:
            return False
        return self.code.co_name != "_" and len(self.source.definitions(self.code.co_qualname)) == 1


def read_code(facts: Facts, module: Module, code: CodeType) -> None:
    body = Body(module, code)
    facts.parts.append((body.part, body.digest))
    if body.source and body.node:
        facts.sources.append((body.part, body.source.excerpt(body.node)))
        facts.docstrings += [(body.part, text) for text in _docstrings(body.source, code)]
    found = references(code)
    follow(facts, module, found)
    namespace = module.namespace
    if found.assigned_globals and namespace is None:
        facts.unwatchable = True
    elif found.assigned_globals and namespace is not None:
        facts.watched.append(lambda: list(map(namespace.get, found.assigned_globals)))


def link_written_functions(facts: Facts, module: Module, statement: Statement) -> None:
    """Link the functions that a statement defines, from the source and not from live objects."""
    for qualname, _ in statement.functions:
        for code in statement.source.compiled(qualname):
            facts.link(Kind.CODE, module, code)


def _docstrings(source: ParsedSource, code: CodeType) -> list[str]:
    nodes = (node for each in nested_code(code) for node in source.definitions(each.co_qualname))
    return [text for node in nodes if (text := ast.get_docstring(node, clean=False))]
