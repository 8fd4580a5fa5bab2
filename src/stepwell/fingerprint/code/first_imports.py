"""Finds the libraries that a step is sure to import, so that they can be loaded ahead of it."""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType

from stepwell.fingerprint.code.bytecode import Import
from stepwell.fingerprint.code.modules import Module, Modules
from stepwell.fingerprint.code.sources import read_source

# An import statement, a docstring and a function's prologue are made of these.
_INERT = (
    *(
        "RESUME",
        "MAKE_CELL",
        "COPY_FREE_VARS",
        "NOP",
        "EXTENDED_ARG",
        "LOAD_CONST",
        "LOAD_SMALL_INT",
    ),
    *("IMPORT_", "STORE_FAST", "STORE_DEREF", "STORE_NAME", "POP_TOP", "SWAP"),
)


def first_imports(modules: Modules, code: CodeType) -> list[tuple[Import, bool]]:
    """List the imports before a function's first branch, also those in the modules that it imports.

    Each comes with whether nothing but imports has run before it.
    """
    found, is_leading = [], True
    for each in _unconditional(modules, code, None, set()):
        is_leading &= each is not None
        found += [(each, is_leading)] if each else []
    return found


def _unconditional(
    modules: Modules, code: CodeType, home: Module | None, seen: set[str]
) -> Iterator[Import | None]:
    """Yield the imports of libraries that aren't loaded, and None wherever other code runs."""
    constants: list[object] = []
    bytecode = dis.Bytecode(code)
    guarded = min((each.start for each in bytecode.exception_entries), default=len(code.co_code))  # type: ignore[attr-defined]
    for each in bytecode:
        if each.opcode in dis.hasjrel or each.offset >= guarded:
            yield None
            return
        if each.opname.startswith("LOAD_"):
            constants.append(each.argval)
        if each.opname == "IMPORT_NAME":
            level, names = constants[-2:]
            statement = Import(level if type(level) is int else 0, each.argval)
            name = home.absolute(statement) if home else each.argval
            members = names if type(names) is tuple else ("",)
            is_unknown = statement.level and not home
            yield from [None] if is_unknown else _followed(modules, name, members, seen)
        elif not each.opname.startswith((*_INERT, "RETURN_")):
            yield None


def _followed(
    modules: Modules, name: str, members: tuple[str, ...], seen: set[str]
) -> Iterator[Import | None]:
    package = modules.named(name.partition(".")[0])
    if not package.is_project:
        if package.name in sys.stdlib_module_names or package.name == "stepwell":
            return
        loaded = vars(sys.modules[name]) if name in sys.modules else None
        missing = (e for e in members if loaded is None or (e and e not in loaded))
        yield from (None if package.is_missing else Import(0, name, each) for each in missing)
        return
    parts = name.split(".")
    ways = (".".join(parts[: n + 1]) for n in range(len(parts)))
    for each in (*ways, *(f"{name}.{member}" for member in members if member)):
        module = modules.named(each)
        if each not in seen and module.namespace is None and module.source:
            seen.add(each)
            with suppress(OSError, SyntaxError, ValueError):
                code = compile(read_source(module.path), module.path, "exec", dont_inherit=True)
                yield from _unconditional(modules, code, module, seen)
