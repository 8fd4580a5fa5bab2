"""Nodes that count the top-level statements of loaded modules, where live objects don't tell."""

import ast
from collections.abc import Collection

from stepwell.fingerprint.code.bytecode import Chain, References, bytecode_digest
from stepwell.fingerprint.code.callees import Scope
from stepwell.fingerprint.code.effects import Effect, LibraryEffects, seeds_generator
from stepwell.fingerprint.code.facts import Facts, Kind, Link, digest_of
from stepwell.fingerprint.code.functions import link_written_functions
from stepwell.fingerprint.code.history import binders_of, history_of
from stepwell.fingerprint.code.imports import note_library
from stepwell.fingerprint.code.loaded import executed_code
from stepwell.fingerprint.code.modules import Module
from stepwell.fingerprint.code.names import count_arguments, follow
from stepwell.fingerprint.code.sources import imported_code
from stepwell.fingerprint.code.statements import Statement
from stepwell.model.reads import Uncheckable

TOP_LEVEL = "<module>"


def read_effects(facts: Facts, module: Module, function: str) -> None:
    """What importing a module, or calling its function, does to libraries: options, patches."""
    part = module.part("code", function or TOP_LEVEL)
    finder = LibraryEffects()
    if effects := finder.of_module(Scope(module), function):
        _count_effects(facts, part, effects)
        if seeds_generator(effects):
            facts.wants.add(Kind.DRAWS)
    if finder.saw_draws:
        facts.latent.append(Link(Kind.DRAWS, module))
    if not function and (outdated := _outdated_code(module)):
        facts.parts.append((part, outdated))


def read_draws(facts: Facts, module: Module, _: object) -> None:
    """Once any module has seeded a shared generator, each draw from it shows in the steps."""
    effects = LibraryEffects(seeded=True).of_module(Scope(module))
    _count_effects(facts, module.part("code", TOP_LEVEL), effects)


def read_binding(facts: Facts, module: Module, name: str) -> None:
    """The statements that applied a library's wrapper, whose options can't be read from it."""
    later = [e for e in module.block.statements if any(chain[0] == name for chain in e.stores)]
    for statement in [*binders_of(module, name), *later]:
        kind = "code" if hasattr(statement.node, "decorator_list") else "global"
        _count(facts, module.part(kind, name), module, name, statement)


def read_history(facts: Facts, module: Module, name: str) -> None:
    """All that went into a value which can't be digested: statements, their code, their reads."""
    part = module.part("global", name)
    history = list(history_of(module, name))
    if not history:
        facts.uncheckable.add(Uncheckable("value", f"{module.name}.{name}"))
    facts.parts.append((part, digest_of([each.digest for _, each in history if not each.imports])))
    for home, statement in history:
        _count(facts, part, home, name, statement)


def follow_statement(
    facts: Facts, scope: Scope, statement: Statement, listed: Collection[Chain] = ()
) -> None:
    """Link what a statement uses, but for the locals of its function."""
    used, found = statement.references, References()
    found.attributes, found.strings = used.attributes, used.strings
    found.imports = list(used.imports)
    for chain in used.globals:
        owner = scope.owner(chain[0])
        if chain in listed:
            continue
        if owner.parent is None:
            found.globals.append(chain)
            _follow_earlier_values(facts, scope.module, chain[0])
        else:
            found.locals.append(chain)
            binders = owner.block.binders(chain[0])
            found.imports += [pair for each in binders for pair in each.imports]
    follow(facts, scope.module, found)


def _count_effects(facts: Facts, part: str, effects: list[Effect]) -> None:
    facts.parts.append((part, digest_of([each.statement.digest for each in effects])))
    for effect in effects:
        _count_effect(facts, part, effect)
    facts.uncheckable = {each for each in facts.uncheckable if each.kind != "connection"}


def _count_effect(facts: Facts, part: str, effect: Effect) -> None:
    scope, statement, listed = effect
    follow_statement(facts, scope, statement, listed)
    if scope.parent is None:
        scope.module.modules.outside.count_recorded(
            facts, part, scope.module.import_name, statement
        )
    elif statement.references.attributes & {"parse_args", "parse_known_args"}:
        count_arguments(facts)
    if statement is not scope.definition:
        facts.sources.append((part, ast.unparse(statement.node) + "\n"))
    if isinstance(statement.node, ast.FunctionDef | ast.ClassDef) and scope.parent is None:
        facts.link(Kind.NAME, scope.module, (statement.node.name,))
        link_written_functions(facts, scope.module, statement)  # a decorator may have hidden them


def _count(facts: Facts, part: str, module: Module, name: str, statement: Statement) -> None:
    for bound, imported in statement.imports:
        origin = module.modules.named(module.absolute(imported))
        if bound in (name, "*") and origin.is_project:
            facts.link(Kind.NAME, origin, (name if bound == "*" else imported.name,))
        elif bound == name:
            note_library(facts, origin)
            facts.parts.append((part, digest_of(origin.name, imported.name)))
    if not statement.imports:
        facts.parts.append((part, statement.digest))
        follow_statement(facts, Scope(module), statement)
        link_written_functions(facts, module, statement)  # a decorator may have hidden them
        module.modules.outside.count_recorded(facts, part, module.import_name, statement)


def _follow_earlier_values(facts: Facts, module: Module, name: str) -> None:
    """A name that was bound again or deleted no longer holds what the statement saw."""
    binders = [each for each in module.block.binders(name) if not each.imports]
    if len(binders) > 1 and module.namespace is not None:
        facts.link(Kind.BINDING, module, name)


def _outdated_code(module: Module) -> str:
    """A digest of the code that ran, if the source has been edited since and can't speak for it."""
    if module.namespace is None or not module.path or imported_code(module.path):
        return ""
    executed = executed_code(module.namespace)
    if executed is None:
        return ""
    current = module.source.compiled(TOP_LEVEL) if module.source else []
    if executed in current:
        return ""
    # Functions are checked against the source one by one, and only if they are reached.
    digest, *others = (bytecode_digest(code, bodies=False) for code in (executed, *current))
    return "" if digest in others else digest
