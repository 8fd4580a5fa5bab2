"""Works out from syntax alone whether a call goes to a library, a project function or some data."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from stepwell.fingerprint.code.bytecode import Chain, Import
from stepwell.fingerprint.code.modules import Module
from stepwell.fingerprint.code.statements import Block, Statement, flatten
from stepwell.fingerprint.code.syntax import spine

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_GET_LOGGER = ("logging", "getLogger")
_OWN_OBJECT = ("self", "cls", "super")


class Scope:
    """A module's top level, or the body of a function in it."""

    def __init__(
        self,
        module: Module,
        definition: Statement | None = None,
        parent: Scope | None = None,
        in_class: Statement | None = None,
    ) -> None:
        self.module = module
        self.definition = definition
        self.parent = parent
        self.in_class = in_class

    @property
    def is_constructor(self) -> bool:
        return self.definition is not None and not self.definition.bound.isdisjoint(_CONSTRUCTORS)

    @cached_property
    def block(self) -> Block:
        if self.definition is None:
            return self.module.block
        body = getattr(self.definition.node, "body", [])
        return Block(flatten(body, self.definition.source))

    @cached_property
    def parameters(self) -> list[str]:
        arguments = getattr(self.definition and self.definition.node, "args", None)
        nodes = ast.iter_child_nodes(arguments) if arguments else ()
        return [node.arg for node in nodes if isinstance(node, ast.arg)]

    @cached_property
    def declared_outer(self) -> set[str]:
        nodes = (each.node for each in self.block.statements)
        return {
            n for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for n in node.names
        }

    def owner(self, name: str) -> Scope:
        """The scope in which a name is bound."""
        if self.parent is None or name in self.parameters:
            return self
        local = self.block.binders(name) and name not in self.declared_outer
        return self if local else self.parent.owner(name)


class Callee(NamedTuple):
    """A library's name, or a project function, or with neither, data that syntax can't tell."""

    library: Chain = ()
    function: Scope | None = None
    is_bound: bool = False  # to an object or to arguments, which the call doesn't show


DATA = Callee()


def callees(scope: Scope, chain: Chain) -> list[Callee]:
    """All that a chain of names may stand for."""
    return list(_Resolver().name(scope, chain)) if chain else []


def is_logger(scope: Scope, name: str) -> bool:
    """Whether a name can only be a standard logger, whose messages and level never count."""
    found = callees(scope, (name, "info"))
    return bool(found) and all(each.library == (*_GET_LOGGER, "info") for each in found)


class _Resolver:
    def __init__(self) -> None:
        self._visited: set[tuple[int, str]] = set()

    def name(self, scope: Scope, chain: Chain) -> Iterator[Callee]:
        name, rest = chain[0], chain[1:]
        if name in _OWN_OBJECT and len(rest) == 1 and scope.in_class and scope.parent:
            yield from self._methods(scope.parent, scope.in_class, rest)
            return
        scope = scope.owner(name)
        if (id(scope.block), name) in self._visited:
            return
        self._visited.add((id(scope.block), name))
        binders = scope.block.binders(name)
        if name in scope.parameters:
            yield DATA
        elif not binders and hasattr(builtins, name):
            yield Callee(("builtins", *chain))
        elif not binders:
            for star in scope.block.binders("*"):
                yield from self._imported(scope, star.imports[0][1]._replace(name=name), rest)
        for binder in binders:
            yield from self._bound(scope, binder, name, rest)

    def _bound(self, scope: Scope, binder: Statement, name: str, rest: Chain) -> Iterator[Callee]:
        if binder.imports:
            yield from self._imported(scope, dict(binder.imports)[name], rest)
        elif isinstance(binder.node, ast.ClassDef):
            yield from self._methods(scope, binder, rest)
        elif isinstance(binder.node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield DATA if rest else Callee(function=Scope(scope.module, binder, scope))
        elif inner := _deferred(binder.assigned):
            yield from (each._replace(is_bound=True) for each in self.name(scope, inner))
            yield DATA
        elif rest and self._gives_logger(scope, binder.assigned):
            yield Callee((*_GET_LOGGER, *rest))
        elif binder.assigned and (source := spine(binder.assigned)):
            found = list(self.name(scope, (*source, *rest)))
            # `decimal.getcontext()` gives the library's own state; most calls give new data.
            is_getter = isinstance(binder.assigned, ast.Call) and source[-1].startswith("get")
            shared = is_getter or not binder.calls
            yield from (each for each in found if shared or each.function)
            if not (shared and any(each.library for each in found)):
                yield DATA
        else:
            for item in filter(None, map(spine, binder.looped)):
                yield from self.name(scope, (*item, *rest))
            yield DATA

    def _gives_logger(self, scope: Scope, value: ast.expr | None) -> bool:
        """Whether it calls a project function that only ever returns a standard logger."""
        if not isinstance(value, ast.Call) or "log" not in "".join(spine(value)[-1:]).lower():
            return False
        returned: list[Callee] = []
        for body in (each.function for each in self._branch().name(scope, spine(value))):
            definition = body and body.definition and body.definition.node
            if not body or not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
                return False
            for node in (each.node for each in body.block.statements):
                if isinstance(node, ast.Return):
                    chain = spine(node.value or node)
                    returned += list(self._branch().name(body, chain) if chain else ()) or [DATA]
        return bool(returned) and all(each.library == _GET_LOGGER for each in returned)

    def _branch(self) -> _Resolver:
        """For a side question, which mustn't mark names as visited for the main one."""
        other = _Resolver()
        other._visited = self._visited.copy()
        return other

    def _methods(self, scope: Scope, binder: Statement, rest: Chain) -> Iterator[Callee]:
        node = binder.node
        assert isinstance(node, ast.ClassDef)
        for each in node.body:
            if isinstance(each, ast.FunctionDef) and each.name in (rest or _CONSTRUCTORS):
                method = Statement(each, (), each.lineno, binder.source)
                yield Callee(function=Scope(scope.module, method, scope, binder), is_bound=True)
        for base in filter(None, map(spine, node.bases)):
            yield from (each for each in self.name(scope, (*base, *rest)) if each.function)
        if rest == ("__init_subclass__",):  # a metaclass is inherited, and runs for each subclass
            for metaclass in filter(None, (spine(each.value) for each in node.keywords)):
                yield from self.name(scope, metaclass)
        elif rest:
            yield DATA

    def _imported(self, scope: Scope, statement: Import, rest: Chain) -> Iterator[Callee]:
        dotted = scope.module.absolute(statement).split(".")
        path = (
            *dotted[: 1 if statement.top_only else None],
            *filter(None, [statement.name]),
            *rest,
        )
        module, path = scope.module.modules.named(path[0]), path[1:]
        if not module.is_project:
            yield Callee((module.name, *path))
            return
        depth = 0 if statement.top_only else len(dotted) - 1
        while path and (depth > 0 or not _rebinds(module, path[0])):
            inner = module.submodule(path[0])
            if inner is None:
                break
            module, path, depth = inner, path[1:], depth - 1
        yield from self.name(Scope(module), path) if path else [DATA]


def _deferred(value: ast.expr | None) -> Chain:
    """What a partial or a lambda goes on to call."""
    if isinstance(value, ast.Call) and value.args and spine(value)[-1:] == ("partial",):
        return spine(value.args[0])
    return spine(value.body) if isinstance(value, ast.Lambda) else ()


def _rebinds(package: Module, name: str) -> bool:
    """Whether a package has something else than its submodule under this name."""
    imports = (dict(binder.imports).get(name) for binder in package.block.binders(name))
    return any(each is None or package.absolute(each) != package.name for each in imports)
