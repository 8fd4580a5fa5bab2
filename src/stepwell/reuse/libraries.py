"""This module works out what a task has read through the libraries that it uses.

That is their versions, the variables and files that they read for themselves, and the shared
libraries below them.
"""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import NamedTuple

from stepwell.fingerprint.distributions import InstalledLibraries
from stepwell.fingerprint.values.names import module_of
from stepwell.libraries import adapter_for
from stepwell.model.reads import REPLACED_LIBRARY, UNSEEN_NATIVE, Read, Uncheckable
from stepwell.observe.machine import Machine
from stepwell.observe.observation import Observation
from stepwell.observe.shared_libraries import may_count, variables_of
from stepwell.observe.variables import summarise
from stepwell.reuse.kinds import FileContent, InstalledFile
from stepwell.reuse.library_imports import LibraryImports, preloaded
from stepwell.reuse.tasks import Task


class LibraryUse(NamedTuple):
    """This is all that a task has read through its libraries."""

    reads: frozenset[Read]
    uncheckable: frozenset[Uncheckable]
    noted: frozenset[tuple[str, str]]  # Each is the kind and the subject of a read to be made.
    variables: str  # This is the subject of a read of `LibraryVariables`, or is empty.


class _Used(NamedTuple):
    """The items of a map mostly agree in this, and then share one answer."""

    modules: frozenset[str]  # The task may have called these libraries.
    named: frozenset[str]  # Its code names these.
    imported: frozenset[str]  # The project imports these.
    variables: tuple[str, ...]
    untraced: tuple[str, ...]
    servers: int  # So many have imported libraries.


class LibraryReads:
    """This gives the reads that a task has made through its libraries. Threads may share it."""

    def __init__(
        self,
        installed: InstalledLibraries,
        machine: Machine,
        folder: Path,
        imported: Callable[[], frozenset[str]],
    ) -> None:
        """`folder` is on this machine, and `imported` names the libraries that the project has."""
        self._installed, self._machine, self._imported = installed, machine, imported
        self._imports = LibraryImports(Path(machine.scope.root), folder, self._describe)
        self._of_used = cache(self._work_out)

    def of(self, task: Task, modules: Collection[str], observation: Observation) -> LibraryUse:
        """`modules` has the top-level names of the libraries that the task may have called."""
        code, scope = task.code, self._machine.scope
        named = frozenset(modules).difference(set(observation.libraries) - code.modules)
        used = _Used(
            frozenset(modules),
            named,
            self._imported() if modules else frozenset(),
            tuple(observation.library_env),
            tuple(observation.untraced),
            len(preloaded),
        )
        found, settings = self._of_used(used)
        # The project's own shared libraries are for the steps that reach its compiled code.
        inside = scope.root + "/"
        mapped = (each for each in observation.mapped if code.native or not each.startswith(inside))
        loaded = [*observation.installed, *mapped]
        reads = {*map(self._file, (*settings, *loaded))}
        # A shared library may ask for variables, as a program may.
        shared = (os.path.join(".", scope.subject(each)) for each in loaded if may_count(each))
        spelled = set(map(variables_of, shared))
        variables = "\n".join(filter(None, [found.variables, *sorted(spelled)]))
        unseen = map(UNSEEN_NATIVE.of, code.native if observation.untraced else ())
        return LibraryUse(
            found.reads | reads, found.uncheckable.union(unseen), found.noted, variables
        )

    def _work_out(self, used: _Used) -> tuple[LibraryUse, list[str]]:
        installed, scope = self._installed, self._machine.scope
        others = used.imported - used.modules
        extensions = [each for each in others if _may_extend(each, used.named)]
        versions = installed.reads([*used.modules, *extensions])
        subjects = {read.subject for read in versions}
        imports = self._imports.of(
            used.named,
            lambda module: installed.reads([module]),
            lambda module: not subjects.isdisjoint(installed.providers(module)),
        )
        versions += installed.reads(imports.modules)
        compiled = frozenset().union(*map(installed.compiled_modules, subjects))
        variables = [*used.variables, *imports.variables, *_own_variables(used.modules, compiled)]
        settings = [path for path in imports.files if not scope.ignores(scope.canonical(path))]
        uncheckable = {
            *imports.uncheckable,
            *map(UNSEEN_NATIVE.of, _unvouched(compiled.intersection(used.untraced))),
            *(REPLACED_LIBRARY.of(each) for each in imports.changed_files() if each in settings),
        }
        found = LibraryUse(
            frozenset(versions),
            frozenset(uncheckable),
            frozenset(imports.noted),
            summarise(variables),
        )
        return found, settings

    def _file(self, path: str) -> Read:
        scope = self._machine.scope
        subject = scope.portable(path := scope.canonical(path))
        is_projects = subject == scope.subject(path) != path and not scope.ignores(path)
        kind = FileContent() if is_projects else InstalledFile()
        return kind.read(subject, kind.look(subject, self._machine))

    def _describe(self, variables: Iterable[str]) -> str:
        return self._machine.library_variables(summarise(variables))


def _may_extend(library: str, others: Collection[str]) -> bool:
    """Tell whether a library may have added to one of the others, as it holds something of one."""
    if adapter_for(library).keeps_no_state or adapter_for(library).is_quiet:
        return False
    loaded = (each for name, each in sys.modules.copy().items() if name.split(".")[0] == library)
    for value in (v for each in loaded if type(each) is ModuleType for v in [*vars(each).values()]):
        if issubclass(type(value), ModuleType | type | FunctionType):
            home = vars(value).get("__name__") if type(value) is ModuleType else module_of(value)
            if str(home).partition(".")[0] in others:
                return True
    return False


def _own_variables(modules: Iterable[str], compiled: Collection[str]) -> Iterator[str]:
    """Yield the variables that compiled libraries may read, where no hook sees that."""
    for module in {*modules, *compiled}:
        yield from adapter_for(module).variables
        if module in compiled and module.isidentifier():
            yield f"{module.strip('_').upper()}_*"


def _unvouched(modules: Iterable[str]) -> Iterator[str]:
    for module in modules:
        adapter = adapter_for(module)
        if not (adapter.shows_its_files or adapter.connects_natively or module.endswith("__mypyc")):
            yield module
