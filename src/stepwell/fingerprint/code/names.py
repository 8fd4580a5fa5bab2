"""From the names that code uses to the things that they stand for."""

import ast
import builtins
import os
import re
import sys
from types import ModuleType

from stepwell.fingerprint.code.bytecode import Chain, Import, References
from stepwell.fingerprint.code.classes import written_names
from stepwell.fingerprint.code.facts import Facts, Kind, Link, digest_of
from stepwell.fingerprint.code.imports import follow_import, note_library
from stepwell.fingerprint.code.modules import Module
from stepwell.fingerprint.code.reflection import PLACEMENT, follow_reflection
from stepwell.fingerprint.code.sources import read_source
from stepwell.fingerprint.code.syntax import Definition
from stepwell.model.reads import Uncheckable

_OPENS_LOCALS = {("locals",), ("eval",), ("exec",)}
_HOUSEKEEPING = {
    *("__doc__", "__file__", "__warningregistry__"),
    *("__annotations__", "__annotate__", "__conditional_annotations__"),
}


def follow(facts: Facts, module: Module, found: References) -> None:
    """Link all that some code in this module uses."""
    for chain in found.globals:
        if module.defines(chain[0]) or chain[0] == "__doc__" or not hasattr(builtins, chain[0]):
            facts.link(Kind.NAME, module, chain)
    for name, statement in found.imports:
        uses = [chain[1:] for chain in found.locals + found.globals if chain[0] == name]
        escapes = name in found.assigned_globals or not _OPENS_LOCALS.isdisjoint(found.globals)
        follow_import(facts, module, statement, [()] if escapes else uses)
    facts.strings += found.strings
    follow_reflection(facts, module, found)


def read_name(facts: Facts, module: Module, chain: Chain) -> None:
    if not module.is_project:
        note_library(facts, module)
        facts.runs_pipelines |= (module.name, *chain[:1]) == ("stepwell", "run")
        if (module.name, *chain[:1]) == ("sys", "argv"):
            count_arguments(facts)
    elif chain[:1] in ((), ("__dict__",)) or is_binary(module):
        facts.link(Kind.MODULE, module)
    elif chain[0] not in PLACEMENT:
        _read_member(facts, module, chain)


def read_module(facts: Facts, module: Module, _: object) -> None:
    """Everything in a module but its pipelines, which only wire steps together."""
    facts.covered.add(module.name)
    defined = (each for each in module.block.statements if isinstance(each.node, Definition))
    order = [name for each in defined if each.declares != "pipeline" for name in each.bound]
    facts.parts.append((f"code:{module.name}", digest_of(_content(module), order)))
    if module.namespace is None:
        facts.link(Kind.IMPORT, module)
        names = [name for name in module.block.names if not _declares_pipeline(module, name)]
    else:
        names = [
            name
            for name, value in list(module.namespace.items())
            if not is_pipeline(value) and not _is_housekeeping(module, name)
        ]
    facts.links += [Link(Kind.NAME, module, (name,)) for name in names]
    facts.docstrings.append((f"code:{module.name}", str((module.namespace or {}).get("__doc__"))))


def read_order(facts: Facts, module: Module, node: ast.ClassDef) -> None:
    facts.parts.append((module.part("code", node.name), digest_of(written_names(node))))


def read_search(facts: Facts, module: Module, subject: tuple[Import, Chain | None]) -> None:
    """Look for a module in the folders that the importing source names."""
    statement, rest = subject
    modules = module.modules
    top = statement.module.partition(".")[0]
    strings = re.findall(r"""["']([^"'\n]+)["']""", module.source.text if module.source else "")
    here = os.path.dirname(module.path)
    folders = [*modules.outside.named_paths(strings, module.path), here, os.path.dirname(here)]
    if statement.level or modules.in_folders(top, folders).is_missing:
        facts.uncheckable.add(Uncheckable("import", top))
    else:
        follow_import(facts, module, statement, [] if rest is None else [rest])


def count_arguments(facts: Facts) -> None:
    facts.parts.append(("global:sys.argv", digest_of(sys.argv[1:])))


def is_binary(module: Module) -> bool:
    """Whether there is a file without source, such as an extension, or one that doesn't parse."""
    if module.namespace is None:
        return bool(module.path) and module.source is None
    return module.path.endswith((".so", ".pyc"))


def is_pipeline(value: object) -> bool:
    kind = type(value)
    return kind.__name__ == "Pipeline" and kind.__module__.startswith("stepwell.")


def _read_member(facts: Facts, module: Module, chain: Chain) -> None:
    name, rest = chain[0], chain[1:]
    facts.link(Kind.GLOBAL, module, name)
    if module.namespace is None:
        known = _follow_imported_name(facts, module, name, rest)
    elif known := name in module.namespace:
        value = module.namespace[name]
        if issubclass(type(value), ModuleType):
            facts.link(Kind.NAME, module.modules.of_object(value), rest)
        return
    if inner := module.submodule(name):
        facts.link(Kind.IMPORT, inner)
        facts.link(Kind.NAME, inner, rest)
    elif not known and name != "__getattr__" and module.defines("__getattr__"):
        facts.link(Kind.NAME, module, ("__getattr__",))


def _follow_imported_name(facts: Facts, module: Module, name: str, rest: Chain) -> bool:
    for binder in module.block.binders(name):
        for statement in (each for bound, each in binder.imports if bound == name):
            follow_import(facts, module, statement, [rest])
    stars = module.block.binders("*")
    rivals = [*stars, *module.block.binders(name)] if stars and name != "*" else []
    uses: list[Chain] = [()] if name == "*" else [(name, *rest)]
    if len(rivals) > 1:  # the last one that has the name wins
        rivals.sort(key=module.block.statements.index)
        order = [each.digest if each in stars else "" for each in rivals]
        facts.parts.append((module.part("global", name), digest_of(order)))
        uses.append(("__all__",))
    for binder in stars:
        follow_import(facts, module, binder.imports[0][1]._replace(name=""), uses)
    return bool(module.block.binders(name))


def _content(module: Module) -> str:
    try:
        return digest_of(read_source(module.path).hex()) if is_binary(module) else ""
    except OSError:
        return "unreadable"


def _declares_pipeline(module: Module, name: str) -> bool:
    return all(binder.declares == "pipeline" for binder in module.block.binders(name))


def _is_housekeeping(module: Module, name: str) -> bool:
    if name in _HOUSEKEEPING:
        return True
    return module.is_notebook and bool(
        re.fullmatch(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|open|get_ipython|__\w+__", name)
    )
