"""Finds the top-level statements that went into a value."""

from collections.abc import Iterator

from stepwell.fingerprint.code.kinds import MISSING, held_objects
from stepwell.fingerprint.code.modules import Module
from stepwell.fingerprint.code.statements import Statement
from stepwell.fingerprint.code.syntax import Definition
from stepwell.fingerprint.values.opaque import nature

_MOST_HELD = 200


def binders_of(module: Module, name: str) -> list[Statement]:
    binders = module.block.binders(name) or module.block.binders("*")
    return binders[-1:] if module.is_notebook else binders


def history_of(module: Module, name: str) -> Iterator[tuple[Module, Statement]]:
    """Statements of any module that bind the name, touch it, or call functions that use it."""
    everywhere = dict.fromkeys([module, *module.modules.loaded])
    words = _users(module, name)
    binders = binders_of(module, name)
    for home in everywhere:
        statements = home.block.statements
        if home is module and binders:
            statements = statements[statements.index(binders[0]) :]
        for statement in statements:
            if statement in binders or not words.isdisjoint(statement.touched):
                yield home, statement


def _users(home: Module, name: str) -> set[str]:
    """The name, other handles on its value, and what uses those, directly or not."""
    words, pending = {name}, [name]
    for word in pending:
        for module in dict.fromkeys([home, *home.modules.spelling(word)]):
            for statement in module.block.mentioning(word):
                found = set(_handles(module, statement, word)) - words
                words |= found
                pending += found
    return words


def _handles(module: Module, statement: Statement, name: str) -> Iterator[str]:
    """The names that a statement binds to code that uses a thing, its holder, or its cursor."""
    if statement.imports:
        yield from (bound for bound, imported in statement.imports if imported.name == name)
    elif isinstance(statement.node, Definition):
        yield from () if statement.declares else statement.bound
    elif namespace := module.namespace:
        target = namespace.get(name, MISSING)
        for bound in statement.bound:
            held = held_objects(namespace.get(bound), _MOST_HELD)
            if any(each is target or nature(type(each)) == "connection" for each in held):
                yield bound
