"""Finds the top-level statements that change state which a step can see without naming it."""

import ast
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from stepwell.fingerprint.code.bytecode import Chain
from stepwell.fingerprint.code.callees import Callee, Scope, callees
from stepwell.fingerprint.code.statements import Statement
from stepwell.fingerprint.code.syntax import spine

# State that decides what is shown, where it is logged or which code is found, but no result.
_QUIET = re.compile(
    r"(stepwell|logging|loguru|structlog|coloredlogs|warnings|faulthandler|atexit|signal|dotenv"
    r"|argparse|site|rich|tqdm|IPython|pytest|mlflow|wandb|comet_ml|neptune|sentry_sdk)\b"
    r"|sys\.(path|argv|std|excepthook|dont_write)|.*\blogging\."
)
_SETTER = re.compile(
    r"(?!sklearn\..*\.set_(output|params)$)"  # these set up one estimator
    r".*\.(\w*seed\w*|set_(?!index|axis|column)\w+|register\w*|setdefault|setlocale|seterr"
    r"|environ\.pop|listens_for|custom_op)$"
    r"|duckdb\.execute|fastcore\..*patch|(spacy|thinc)\..*(component|factory|registry)"
)
_CONFIGURES = re.compile(
    r"seed|^_?(un|re)?set(?!attr)|^use|config|option|register|^enable|^disable|patch|install|^init"
    r"|^rc$|rcParams|environ|putenv|chdir|umask|tzset|limit|^add_type|switch_backend|^pickle$",
    re.IGNORECASE,
)
_OUTPUT = re.compile(
    r"save|dump|write|^to_|plot|show|print|display|^log|^info|^debug|^warn|^close|assert|echo"
    r"|^check|^require|^download|mkdir|makedirs"
)
_DRAWS = re.compile(r"(numpy\.)?random\.(?!default_rng|[A-Z])|torch\.(rand|normal|nn\.[A-Z])")

# Each call in a statement, with all that it may go to.
_Calls = list[tuple[ast.expr, list[Callee]]]


class Effect(NamedTuple):
    """A statement, and the names in it that needn't be followed since their effects are listed."""

    scope: Scope
    statement: Statement
    listed: frozenset[Chain] = frozenset()


def seeds_generator(effects: list[Effect]) -> bool:
    return any("seed" in spine(c)[-1] for each in effects for c in each.statement.calls if spine(c))


class LibraryEffects:
    """With `seeded`, drawing from a shared generator is an effect. Without, it is only noted."""

    def __init__(self, *, seeded: bool = False) -> None:
        self.saw_draws = False
        self._seeded = seeded
        self._functions: dict[ast.AST, list[Effect]] = {}

    def of_module(self, scope: Scope, function: str = "") -> list[Effect]:
        """The statements that configure libraries at import, in this module or in what it calls.

        With a qualified name, those that do so when that function of the module is called.
        """
        if not function:
            return self._of_block(scope, strict=scope.module.is_notebook)
        bodies = (each.function for each in callees(scope, tuple(function.split("."))))
        return [each for body in bodies if body for each in self._of_function(body, strict=True)]

    def _of_block(self, scope: Scope, strict: bool) -> list[Effect]:
        found: list[Effect] = []
        for statement in scope.block.statements:
            if not statement.calls and not statement.stores:
                continue
            # Scripts and notebooks mostly call libraries to show things, not to configure them.
            careful = strict or statement.in_script_block
            calls = [(call, callees(scope, spine(call))) for call in statement.calls]
            inner, listed = self._in_callees(calls, careful)
            if any(_patches(scope, *each) for each in calls):
                found += [Effect(scope, statement), *inner]
            elif inner or _configures(scope, statement, calls, careful):
                found += [Effect(scope, statement, listed), *inner]
            elif not strict and _draws(calls):
                self.saw_draws = True
                found += [Effect(scope, statement)] if self._seeded else []
        return found

    def _in_callees(self, calls: _Calls, strict: bool) -> tuple[list[Effect], frozenset[Chain]]:
        inner: list[Effect] = []
        listed = set()
        for call, found in calls:
            for callee in found:
                if callee.function and (effects := self._of_function(callee.function, strict)):
                    inner += effects
                    if not callee.is_bound:
                        listed.add(spine(call))
        return inner, frozenset(listed)

    def _of_function(self, scope: Scope, strict: bool) -> list[Effect]:
        assert scope.definition is not None
        node = scope.definition.node
        if node not in self._functions:
            self._functions[node] = []
            if effects := self._of_block(scope, strict):
                own = [each.statement for each in effects if each.scope is scope]
                support = [Effect(scope, each) for each in _support(scope, own)]
                found = [Effect(scope, scope.definition), *support, *effects]
                self._functions[node] = list(dict.fromkeys(found))
        return self._functions[node]


def _support(scope: Scope, chosen: list[Statement]) -> list[Statement]:
    """The other statements of a function that decide whether these run, and with what."""
    statements = scope.block.statements
    before = statements[: statements.index(chosen[-1])]
    needed = chosen + [each for each in before if isinstance(each.node, ast.Return | ast.Raise)]
    for statement in needed:
        names = {chain[0] for chain in statement.references.globals}
        for each in statements:
            stored = {chain[0] for chain in each.changed}
            if each not in needed and not each.imports and names & (each.bound | stored):
                needed.append(each)
    return [each for each in statements if each in needed and each not in chosen]


def _library_names(found: list[Callee]) -> Iterator[str]:
    return (".".join(each.library) for each in found if each.library)


def _is_library_state(scope: Scope, chain: Chain) -> bool:
    return any(not _QUIET.match(name) for name in _library_names(callees(scope, chain)))


def _patches(scope: Scope, call: ast.expr, found: list[Callee]) -> bool:
    """Whether it hands a library's module or class to a project function that changes it."""
    if not isinstance(call, ast.Call):
        return False
    for function in (each.function for each in found if each.function):
        names = [name for name in function.parameters if name not in ("self", "cls")]
        keywords = ((each.arg, each.value) for each in call.keywords if each.arg)
        for name, value in [*zip(names, call.args, strict=False), *keywords]:
            is_named = isinstance(value, ast.Name | ast.Attribute)
            if is_named and _is_library_state(scope, spine(value)) and name in _patched(function):
                return True
    return False


def _patched(function: Scope) -> Iterator[str]:
    """The names whose objects a function, or one inside it, sets something on."""
    assert function.definition is not None
    for node in ast.walk(function.definition.node):
        if isinstance(node, ast.Call) and spine(node) == ("setattr",) and node.args:
            yield from spine(node.args[0])[:1]
        elif (isinstance(node, ast.Call) and _SETTER.match(".".join(spine(node)))) or (
            isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
        ):
            yield from spine(node)[:1]


def _configures(scope: Scope, statement: Statement, calls: _Calls, strict: bool) -> bool:
    if any(_is_library_state(scope, chain) for chain in statement.stores):
        return True
    for call, found in calls:
        discarded = isinstance(statement.node, ast.Expr) and statement.node.value is call
        for name in _library_names(found):
            if name.startswith("warnings.") and "error" in statement.references.strings:
                return True
            if not _QUIET.match(name) and _is_setter(name, discarded, strict):
                return True
    return False


def _is_setter(name: str, discarded: bool, strict: bool) -> bool:
    package, *below = name.split(".")
    if package == "builtins" or not below:
        return False
    if not discarded:
        return bool(_SETTER.match(name))
    if strict or package in sys.stdlib_module_names or name.startswith("matplotlib.pyplot"):
        return any(map(_CONFIGURES.search, below)) or name.endswith(".start")
    return bool(_SETTER.match(name)) or not _OUTPUT.search(below[-1])


def _draws(calls: _Calls) -> bool:
    """Whether it takes numbers from a shared generator, which moves that on for the steps."""
    return any(_DRAWS.match(name) for _, found in calls for name in _library_names(found))
