"""Code that finds things by other means than their names, and so reaches more."""

import re
from collections.abc import Iterable

from stepwell.fingerprint.code.bytecode import Chain, References
from stepwell.fingerprint.code.dates import dates_in_code
from stepwell.fingerprint.code.facts import Facts, Kind, Link
from stepwell.fingerprint.code.imports import follow_module_name
from stepwell.fingerprint.code.kinds import texts_in
from stepwell.fingerprint.code.modules import Module

# These say where a module is and how it was loaded. Its name is in the name of every part.
PLACEMENT = frozenset(
    {"__builtins__", "__cached__", "__loader__", "__name__", "__package__", "__path__", "__spec__"}
)
_OPENS_NAMESPACE = {"globals", "eval", "exec"}
_OPENS_NAMESPACE_ATTRIBUTES = {"currentframe", "_getframe"}
# These open the namespace of a caller, or of any function or class at hand.
_OPENS_ANY_NAMESPACE = {"__globals__", "f_globals", "getmodule"}
_IMPORTS_BY_NAME = {"import_module", "__import__", "find_spec"}
# Some libraries look up names from a text in their caller's globals. By the words that show
# such a call, the piece of the text that may hold names.
_EVALUATES_TEXT = {
    ("query", "eval"): r"@[\w.]+",
    ("query", "sql", "execute", "SQLContext"): r"(?i)(?<=\bfrom|\bjoin)\s+\w+",
    ("ols", "glm", "logit", "from_formula", "dmatrix", "dmatrices", "model_matrix"): r".*[~(].*",
    ("ne", "numexpr", "pd.eval", "pandas.eval", "TypeAdapter"): r".+",
}
_READS_DOCSTRINGS = {"__doc__", "getdoc", "getsource", "model_json_schema", "json_schema"}
_READS_ANNOTATIONS = {
    *("__annotations__", "get_annotations", "get_type_hints", "getfullargspec", "signature"),
    *("singledispatch", "TypeAdapter", "validate_call"),
}
_READS_ENVIRONMENT = {"environ", "environb", "getenv"}
_DOTTED = re.compile(r"[^\W\d]\w*(?:\.[^\W\d]\w*)*")


def follow_reflection(facts: Facts, module: Module, found: References) -> None:
    roots = {chain[0] for chain in found.globals}
    chains = found.globals + found.locals
    words = roots | found.attributes | {statement.name for _, statement in found.imports}
    quoted = words.union(found.strings)
    opens = any(not module.defines(name) for name in roots & _OPENS_NAMESPACE)
    if opens or words & _OPENS_NAMESPACE_ATTRIBUTES or words & _OPENS_ANY_NAMESPACE:
        facts.link(Kind.MODULE, module)
    facts.latent.append(Link(Kind.MODULE, module))
    _follow_evaluated(facts, module, found, words | {".".join(chain) for chain in chains})
    in_registry = any(chain[:2] == ("sys", "modules") for chain in chains)
    if in_registry or words & _IMPORTS_BY_NAME:
        _follow_named_modules(facts, module, found.strings, "__name__" in roots, in_registry)
    facts.wants_docstrings |= bool(quoted & _READS_DOCSTRINGS)
    facts.reads_environment |= bool(words & _READS_ENVIRONMENT)
    facts.uncheckable.update(dates_in_code(words, found.strings))
    wanted = {
        Kind.ANNOTATIONS: quoted & _READS_ANNOTATIONS,
        Kind.SUBCLASSES: "__subclasses__" in quoted,
        Kind.ORDER: "vars" in roots or "__dict__" in quoted,
        Kind.MODULE: words & _OPENS_ANY_NAMESPACE or (in_registry and "__module__" in words),
        Kind.SEARCH: changes_import_path(chains),
    }
    facts.wants.update(kind for kind, is_wanted in wanted.items() if is_wanted)


def follow_text(facts: Facts, module: Module, text: str) -> None:
    """Link the globals that a piece of text names, such as an annotation or a query."""
    for dotted in _DOTTED.findall(text):
        chain = tuple(dotted.split("."))
        is_step = any(binder.declares for binder in module.block.binders(chain[0]))
        if module.defines(chain[0]) and not is_step:  # a table often has the name of its step
            facts.link(Kind.NAME, module, chain)


def changes_import_path(chains: Iterable[Chain]) -> bool:
    return any(chain[:2] in (("sys", "path"), ("site", "addsitedir")) for chain in chains)


def _follow_evaluated(facts: Facts, module: Module, found: References, words: set[str]) -> None:
    for signs, pattern in _EVALUATES_TEXT.items():
        if not words.isdisjoint(signs):
            names = [chain[0] for chain in found.globals if chain[0] not in PLACEMENT]
            values = map(module.namespace.get if module.namespace else module.block.literal, names)
            held = (value for value in values if type(value) in (str, list, tuple, dict))
            for text in [*found.strings, *(text for value in held for text in texts_in(value))]:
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
