"""From the names that code uses to the things that they stand for."""

import builtins
import os
import re
import sys
from collections.abc import Iterable
from types import ModuleType

from stepwell.fingerprint.code.bytecode import Chain, Import, References
from stepwell.fingerprint.code.dates import dates_in_code
from stepwell.fingerprint.code.facts import Facts, Kind, Link, digest_of
from stepwell.fingerprint.code.modules import Module
from stepwell.fingerprint.code.sources import read_source
from stepwell.model.reads import Uncheckable

# These say where a module is and how it was loaded. Its name is in the name of every part.
PLACEMENT = frozenset(
    {"__builtins__", "__cached__", "__loader__", "__name__", "__package__", "__path__", "__spec__"}
)
_OPENS_NAMESPACE = {"globals", "eval", "exec"}
_OPENS_NAMESPACE_ATTRIBUTES = {"__globals__", "f_globals", "currentframe", "_getframe"}
_IMPORTS_BY_NAME = {"import_module", "__import__", "find_spec"}
# Some libraries look up names from a text in their caller's globals. By the words that show
# such a call, the piece of the text that may hold names.
_EVALUATES_TEXT = {
    ("query", "eval"): r"@[\w.]+",
    ("query", "sql", "execute", "SQLContext"): r"(?i)(?<=\bfrom|\bjoin)\s+\w+",
    ("ols", "glm", "logit", "from_formula", "dmatrix", "dmatrices", "model_matrix"): r".*[~(].*",
    ("ne", "numexpr", "pd.eval", "pandas.eval"): r".+",
}
_READS_DOCSTRINGS = {"__doc__", "getdoc", "getsource", "model_json_schema", "json_schema"}
_READS_ANNOTATIONS = {"__annotations__", "get_annotations", "get_type_hints", "signature"}
_READS_ENVIRONMENT = {"environ", "environb", "getenv"}
_NAMES_FOLDERS = {"parent", "parents", "parts", "dirname", "relative_to", "relpath", "sep"}
_NO_LIBRARY = ("stepwell", "__main__", "")
_DOTTED = re.compile(r"[^\W\d]\w*(?:\.[^\W\d]\w*)*")


def follow(facts: Facts, module: Module, found: References) -> None:
    """Link all that some code in this module uses."""
    for chain in found.globals:
        if module.defines(chain[0]) or chain[0] == "__doc__" or not hasattr(builtins, chain[0]):
            facts.link(Kind.NAME, module, chain)
    for name, statement in found.imports:
        uses = [chain[1:] for chain in found.locals + found.globals if chain[0] == name]
        escapes = name in found.assigned_globals
        follow_import(facts, module, statement, [()] if escapes else uses)
    facts.strings += found.strings
    _follow_reflection(facts, module, found)


def follow_import(facts: Facts, module: Module, statement: Import, uses: Iterable[Chain]) -> None:
    """Link what an import statement does, and the given attributes of the name that it binds."""
    name = module.absolute(statement)
    top, *below = name.split(".")
    target = follow_module_name(facts, module, name)
    if target is None:
        facts.latent += [Link(Kind.SEARCH, module, (statement, rest)) for rest in [None, *uses]]
        return
    if statement.name and target.is_project and (inner := target.submodule(statement.name)):
        facts.link(Kind.IMPORT, inner)
    for rest in uses:
        if statement.top_only:
            facts.link(Kind.NAME, module.modules.named(top), rest)
            if rest == tuple(below[: len(rest)]):
                facts.link(Kind.NAME, target, ())
        else:
            facts.link(Kind.NAME, target, (statement.name, *rest) if statement.name else rest)


def follow_module_name(facts: Facts, module: Module, name: str) -> Module | None:
    """Link the import of a module and its parents. Gives None if its top package isn't there."""
    names = name.split(".")
    for count in range(1, len(names) + 1):
        target = module.modules.named(".".join(names[:count]))
        if not target.is_project:
            note_library(facts, target)
            return None if count == 1 and target.is_missing else target
        facts.link(Kind.IMPORT, target)
    return target


def follow_text(facts: Facts, module: Module, text: str) -> None:
    """Link the globals that a piece of text names, such as an annotation or a query."""
    for dotted in _DOTTED.findall(text):
        chain = tuple(dotted.split("."))
        is_step = any(binder.declares for binder in module.block.binders(chain[0]))
        if module.defines(chain[0]) and not is_step:  # a table often has the name of its step
            facts.link(Kind.NAME, module, chain)


def note_library(facts: Facts, module: Module) -> None:
    package = module.name.partition(".")[0]
    below_project = module.name != package and module.modules.named(package).is_project
    if package not in _NO_LIBRARY and package not in sys.stdlib_module_names and not below_project:
        facts.libraries.add(package)


def read_name(facts: Facts, module: Module, chain: Chain) -> None:
    if not module.is_project:
        note_library(facts, module)
        if (module.name, *chain[:1]) == ("sys", "argv"):
            count_arguments(facts)
    elif chain[:1] in ((), ("__dict__",)) or is_binary(module):
        facts.link(Kind.MODULE, module)
    elif chain[0] not in PLACEMENT:
        _read_member(facts, module, chain)


def read_module(facts: Facts, module: Module, _: object) -> None:
    """Everything in a module but its pipelines, which only wire steps together."""
    facts.covered.add(module.name)
    facts.parts.append((f"code:{module.name}", digest_of(_content(module))))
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


def read_search(facts: Facts, module: Module, subject: tuple[Import, Chain | None]) -> None:
    """Look for a module in the folders that the importing source names."""
    statement, rest = subject
    modules = module.modules
    top = statement.module.partition(".")[0]
    strings = re.findall(r"""["']([^"'\n]+)["']""", module.source.text if module.source else "")
    here = os.path.dirname(module.path)
    folders = [*modules.outside.named_paths(strings, module.path), here, os.path.dirname(here)]
    if statement.level or modules.in_folders(top, folders).is_missing:
        facts.uncheckable.add(Uncheckable("value", f"import of {top} after sys.path is changed"))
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


def changes_import_path(chains: Iterable[Chain]) -> bool:
    return any(chain[:2] in (("sys", "path"), ("site", "addsitedir")) for chain in chains)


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
    for binder in module.block.binders("*"):
        origin = binder.imports[0][1]._replace(name="")
        follow_import(facts, module, origin, [()] if name == "*" else [(name, *rest)])
    return bool(module.block.binders(name))


def _follow_reflection(facts: Facts, module: Module, found: References) -> None:
    """Widen for code that finds things by other means than their names."""
    roots = {chain[0] for chain in found.globals}
    chains = found.globals + found.locals
    words = roots | found.attributes | {statement.name for _, statement in found.imports}
    quoted = words.union(found.strings)
    opens = any(not module.defines(name) for name in roots & _OPENS_NAMESPACE)
    if opens or words & _OPENS_NAMESPACE_ATTRIBUTES:
        facts.link(Kind.MODULE, module)
    _follow_evaluated(facts, module, found, words | {".".join(chain) for chain in chains})
    in_registry = any(chain[:2] == ("sys", "modules") for chain in chains)
    if in_registry or words & _IMPORTS_BY_NAME:
        _follow_named_modules(facts, module, found.strings, "__name__" in roots, in_registry)
    facts.wants_docstrings |= bool(quoted & _READS_DOCSTRINGS)
    facts.reads_environment |= bool(words & _READS_ENVIRONMENT)
    facts.uncheckable.update(dates_in_code(words, found.strings))
    splits = "/" in found.strings and not words.isdisjoint(("split", "rsplit"))
    facts.names_folders |= splits or bool(words & _NAMES_FOLDERS)
    wanted = {
        Kind.ANNOTATIONS: quoted & _READS_ANNOTATIONS,
        Kind.SUBCLASSES: "__subclasses__" in quoted,
        Kind.SEARCH: changes_import_path(chains),
    }
    facts.wants.update(kind for kind, is_wanted in wanted.items() if is_wanted)


def _follow_evaluated(facts: Facts, module: Module, found: References, words: set[str]) -> None:
    for signs, pattern in _EVALUATES_TEXT.items():
        if not words.isdisjoint(signs):
            names = [chain[0] for chain in found.globals if chain[0] not in PLACEMENT]
            values = map(module.namespace.get if module.namespace else module.block.literal, names)
            for text in [*found.strings, *(value for value in values if type(value) is str)]:
                follow_text(facts, module, " ".join(re.findall(pattern, text)))


def _follow_named_modules(
    facts: Facts, module: Module, strings: list[str], own: bool, in_registry: bool
) -> None:
    """A computed import is seen when the task runs, but a look into `sys.modules` isn't."""
    candidates = [module.modules.named(text) for text in strings if _DOTTED.fullmatch(text)]
    facts.libraries.update(e.name for e in candidates if e.is_missing and e.name.isidentifier())
    named = [each for each in candidates if not each.is_missing] + [module] * (own and in_registry)
    for each in named or (module.modules.loaded if in_registry else ()):
        follow_module_name(facts, module, each.import_name)
        facts.link(Kind.NAME, each, ())


def _content(module: Module) -> str:
    try:
        return digest_of(read_source(module.path).hex()) if is_binary(module) else ""
    except OSError:
        return "unreadable"


def _declares_pipeline(module: Module, name: str) -> bool:
    return all(binder.declares == "pipeline" for binder in module.block.binders(name))


def _is_housekeeping(module: Module, name: str) -> bool:
    if name in ("__doc__", "__file__", "__annotations__", "__warningregistry__"):
        return True
    return module.is_notebook and bool(
        re.fullmatch(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|open|get_ipython|__\w+__", name)
    )
