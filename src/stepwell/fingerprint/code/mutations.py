"""Finds the statements of a module that isn't loaded which may change the project's own data."""

import ast
from collections.abc import Iterator

from stepwell.fingerprint.code.bytecode import Chain
from stepwell.fingerprint.code.callees import DATA, Callee, Scope, callees
from stepwell.fingerprint.code.statements import Statement
from stepwell.fingerprint.code.syntax import NOT_LITERAL, spine


class Mutations:
    """Remembers its answer for each function."""

    def __init__(self) -> None:
        self._functions: dict[ast.AST, bool] = {}

    def by_statement(self, scope: Scope, statement: Statement) -> bool:
        if any(self._is_shared(scope, chain) for chain in statement.stores):
            return True
        for chain in statement.changed:
            if DATA in callees(scope, chain) and self._is_shared(scope, chain):
                return True
        called = list(_class_hooks(scope, statement.node))
        # There is no telling what a function does that was made, looked up or passed in.
        wary = scope.parent is None or isinstance(statement.node, ast.Expr)
        for chain in map(spine, statement.calls):
            called += (found := callees(scope, chain))
            if wary and len(chain) == 1 and DATA in found:
                return True
        return any(map(self._by_callee, called))

    def _by_callee(self, callee: Callee) -> bool:
        return callee.function is not None and self._by_function(callee.function)

    def _by_function(self, scope: Scope) -> bool:
        assert scope.definition is not None
        node = scope.definition.node
        if node not in self._functions:
            self._functions[node] = False
            self._functions[node] = bool(scope.declared_outer) or any(
                self._by_function(Scope(scope.module, each, scope))
                if isinstance(each.node, ast.FunctionDef)
                else self.by_statement(scope, each)
                for each in scope.block.statements
            )
        return self._functions[node]

    def _is_shared(self, scope: Scope, chain: Chain) -> bool:
        """Whether changing this may show under another name than its own."""
        name = chain[0]
        owner = scope.owner(name)
        if name in owner.parameters:
            return name != "self" or not _is_made_in(owner, chain)
        if any(each.library for each in callees(scope, chain)):
            return False
        if scope.parent is None:
            return scope.block.literal(name) is NOT_LITERAL
        if owner.parent is None:
            return True
        sources = [spine(each.assigned or each.node) for each in owner.block.binders(name)]
        loops = any(isinstance(each.node, ast.expr) for each in owner.block.binders(name))
        return loops or any(DATA in callees(owner, each) for each in sources if each[:1] != (name,))


def _is_made_in(method: Scope, chain: Chain) -> bool:
    """Whether a constructor has set this attribute itself, unlike one of the class."""
    stores = (stored for each in method.block.statements for stored in _attributes_set(each))
    return method.is_constructor and chain[:2] in stores


def _attributes_set(statement: Statement) -> Iterator[Chain]:
    nodes = (node for node in statement.running if isinstance(node, ast.Attribute))
    return (spine(node) for node in nodes if isinstance(node.ctx, ast.Store))


def _class_hooks(scope: Scope, node: ast.AST) -> Iterator[Callee]:
    """What defining a class calls: `__init_subclass__` of its bases, and its metaclass."""
    if isinstance(node, ast.ClassDef):
        for base in filter(None, map(spine, node.bases)):
            yield from callees(scope, (*base, "__init_subclass__"))
        for keyword in node.keywords:
            yield from callees(scope, spine(keyword.value))
