"""Nodes that read the source of a module which a step imports only when it runs.

Plain functions, literals and imports get the same digests here as when their module is loaded.
"""

import ast

from stepwell.fingerprint.code.callees import Scope, is_logger
from stepwell.fingerprint.code.describe import Describer
from stepwell.fingerprint.code.facts import Facts, Kind, Link, digest_of
from stepwell.fingerprint.code.functions import link_written_functions
from stepwell.fingerprint.code.imports import follow_import
from stepwell.fingerprint.code.modules import Module
from stepwell.fingerprint.code.mutations import Mutations
from stepwell.fingerprint.code.reflection import changes_import_path, follow_text
from stepwell.fingerprint.code.statements import Statement
from stepwell.fingerprint.code.syntax import NOT_LITERAL, Definition, literal, spine
from stepwell.fingerprint.code.toplevel import TOP_LEVEL, follow_statement

_IMMUTABLE = (str, bytes, int, float, type(None))


def read_import(facts: Facts, module: Module, _: object) -> None:
    """What the import will do besides binding names: more imports, and changes to shared state."""
    if module.namespace is not None or not module.path:
        return
    if module.source is None:
        facts.link(Kind.MODULE, module)
    facts.link(Kind.EFFECTS, module)
    facts.latent.append(Link(Kind.SUBCLASSES, module))
    scope, mutations = Scope(module), Mutations()
    active = []
    for statement in module.block.statements:
        for _, imported in statement.imports:
            follow_import(facts, module, imported, [])
        if changes_import_path([*statement.stores, *map(spine, statement.calls)]):
            facts.wants.add(Kind.SEARCH)
        if _binds_unseen_names(statement) or mutations.by_statement(scope, statement):
            active.append(statement)
    if active:
        _count(facts, module.part("code", TOP_LEVEL), module, active)


def read_statements(facts: Facts, module: Module, name: str) -> None:
    """The statements that will give a name its value."""
    statements = binders = module.block.binders(name)
    if not all(each.imports for each in binders):
        statements = module.block.shapers(name)
        if is_logger(Scope(module), name):
            statements = [each for each in statements if each in binders or each.stores]
    elif binders and not binders[-1].guards:  # changes to an imported object count at its home
        statements = binders[-1:]
    part = module.part("global", name)
    only = statements[0] if len(statements) == 1 and not statements[0].guards else None
    if name == "__doc__" and module.source:
        docstring = ast.get_docstring(ast.Module(module.source.body, []), clean=False)
        facts.parts.append((part, Describer(facts, module, name).literal(docstring)))
    elif only and (value := module.block.literal(name)) is not NOT_LITERAL:
        facts.parts.append((part, Describer(facts, module, name).literal(value)))
        facts.unwatchable |= not _is_immutable(value)
    elif only and only.imports:
        origin = _imported_name(module, only, name)
        if origin not in (name, f"{module.name}.{name}"):
            facts.parts.append((part, digest_of(origin)))
    elif _is_plain_function(binders):
        _link_functions(facts, module, binders[0])
    elif statements:
        is_code = all(isinstance(each.node, Definition) for each in binders)
        _count(facts, module.part("code" if is_code else "global", name), module, statements, name)


def read_derived_classes(facts: Facts, module: Module, _: object) -> None:
    for statement in module.block.statements:
        if isinstance(statement.node, ast.ClassDef) and statement.node.bases:
            facts.link(Kind.NAME, module, (statement.node.name,))


def _count(
    facts: Facts, part: str, module: Module, statements: list[Statement], name: str = ""
) -> None:
    digests = []
    rivals = len(module.block.binders(name)) > 1
    for statement in statements:
        node = statement.node
        if statement.imports:
            own = _imported_name(module, statement, name)
            digests.append(digest_of(own, statement.conditions))
        else:
            # Where several define one name, their order decides which body is the one in use.
            bodies = statement.reader.whole_digest(node) if rivals else ""
            digests.append(digest_of(statement.digest, bodies, _versions(module, statement)))
        follow_statement(facts, Scope(module), statement)
        _link_functions(facts, module, statement)
        facts.unwatchable |= _holds_state(statement)
        if isinstance(node, ast.ClassDef) and module.source:
            facts.sources.append((part, module.source.excerpt(node)))
            facts.latent.append(Link(Kind.ORDER, module, node))
            facts.docstrings.append((part, ast.get_docstring(node, clean=False) or ""))
            for field in (each for each in node.body if isinstance(each, ast.AnnAssign)):
                follow_text(facts, module, ast.unparse(field.annotation))
    facts.parts.append((part, digest_of(digests)))


def _versions(module: Module, statement: Statement) -> list[tuple[str, int]]:
    """For each name that it uses, how many statements have shaped that name by then."""
    position = module.block.statements.index(statement)
    earlier = set(module.block.statements[:position])
    names = sorted({chain[0] for chain in statement.references.globals})
    shaping = [
        (name, module.block.shapers(name))
        for name in names
        if any(each.assigned for each in module.block.binders(name))
    ]
    return [(name, len(earlier.intersection(statements))) for name, statements in shaping]


def _link_functions(facts: Facts, module: Module, statement: Statement) -> None:
    link_written_functions(facts, module, statement)
    for _, node in statement.functions:
        facts.latent.append(Link(Kind.ANNOTATIONS, module, node))
        defaults = filter(None, (*node.args.defaults, *node.args.kw_defaults))
        facts.unwatchable |= not all(_is_immutable(literal(each)) for each in defaults)


def read_written_annotations(facts: Facts, module: Module, node: ast.FunctionDef) -> None:
    nodes = [getattr(each, "annotation", None) for each in ast.iter_child_nodes(node.args)]
    text = " ".join(ast.unparse(each) if each else "-" for each in (*nodes, node.returns))
    facts.parts.append((module.part("code", node.name), digest_of(text)))
    follow_text(facts, module, text)


def _is_plain_function(binders: list[Statement]) -> bool:
    """Whether its code says it all: one definition, no decorator, literal defaults."""
    if len(binders) != 1 or binders[0].guards or binders[0].references.globals:
        return False
    return isinstance(binders[0].node, ast.FunctionDef | ast.AsyncFunctionDef)


def _imported_name(module: Module, statement: Statement, name: str) -> str:
    imported = dict(statement.imports).get(name) or statement.imports[0][1]
    origin = module.absolute(imported)
    if imported.top_only:
        return origin.partition(".")[0]
    return f"{origin}.{imported.name}" if imported.name else origin


def _binds_unseen_names(statement: Statement) -> bool:
    return any(spine(call)[:1] in (("globals",), ("exec",), ("vars",)) for call in statement.calls)


def _holds_state(statement: Statement) -> bool:
    """Whether a task might change what this makes, which can't be watched before it exists."""
    if isinstance(statement.node, ast.ClassDef):
        return any(isinstance(each, ast.Assign) for each in statement.node.body)
    value = statement.assigned
    return value is not None and not any("ogger" in name for name in spine(value))


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)
