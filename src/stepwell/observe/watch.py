"""Watches one step call at a time, from inside the task process."""

import _thread
import functools
import os
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from stepwell.fingerprint.project import Project
from stepwell.fingerprint.values.names import portable_name
from stepwell.model.reads import Uncheckable
from stepwell.observe import guesses
from stepwell.observe.filtering import EventFilter
from stepwell.observe.hooks import appends, environment, processes
from stepwell.observe.hooks.install import install, install_untraced
from stepwell.observe.hooks.journal import APPENDING, BUSY, Event, Journal, Op
from stepwell.observe.hooks.patches import Patches
from stepwell.observe.hooks.recorder import recorder
from stepwell.observe.inherited import note_inherited, reopen_inherited
from stepwell.observe.observation import Observation
from stepwell.observe.scope import PathScope
from stepwell.observe.spans import appended_by, opens_untapped
from stepwell.observe.supervise import Observer
from stepwell.observe.variables import value_of

__all__ = ["OuterStep", "Watch", "prepare", "project_at", "reopen_inherited"]

_SECONDS_PER_EVENT = 12e-6  # as measured, roughly


@functools.cache
def project_at(root: Path) -> Project:
    """One for the process, so that tasks inherit what it has found out."""
    return Project(root)


@functools.cache
def prepare(root: Path) -> Patches:
    """Put the hooks in place, idle. Doing so before forking spares each task milliseconds."""
    recorder.is_project = project_at(root).is_project_file
    PathScope(root, ()).ignores("/")  # fills the caches
    patches = install()
    appends.install(patches)
    patches.rebind(thorough=True)
    return patches


class Watch:
    """Installs the hooks for good, so make just one, in a process that ends with the task."""

    def __init__(
        self, *, root: Path, journal: Path, observer: Observer, own: Sequence[Path]
    ) -> None:
        patches = prepare(root)
        recorder.traced = observer == "kernel"
        if not recorder.traced:
            install_untraced(patches)
            patches.rebind()
        self._journal = Journal(str(journal))
        self._scope = PathScope(root, [*own, journal])
        self._environ: dict[bytes, bytes] = vars(os.environ)["_data"]
        self._search_path = os.environ.get("PYTHONPATH")
        setting = "\n".join([observer, "tracked", str(journal), sys.prefix])
        os.environ.update(processes.with_hooks(os.environ, setting))
        # An import has its effects once, so it counts for every later call in this process.
        self._libraries: set[str] = set()
        self._imported: set[str] = set()
        self._events = 0
        self._before: dict[bytes, bytes] = {}

    def begin(
        self,
        *,
        declared: Sequence[str] = (),
        env: Sequence[str] = (),
        mentioned: Sequence[str] = (),
        modules: Collection[str] = (),
        inherited: Collection[int] = (),
    ) -> None:
        """Start counting.

        `declared` paths are already in the key, and variables in `env` count regardless.
        The step's code can reach the strings `mentioned`, the libraries `modules` and the
        descriptors `inherited`.
        """
        self._declared_env = env
        if self._before != self._environ:
            self._before = self._environ.copy()
            vars(self).pop("_original", None)
        self._process = _process_state()
        environment.start_afresh()
        appends.start_afresh()
        self._journal.skip()
        self._news: list[Event] = []
        self._sieve = EventFilter(self._scope, declared)
        recorder.sink = self._journal.add
        if inherited or not recorder.traced:
            with recorder:
                for fd in inherited:
                    note_inherited(fd)
                if not recorder.traced:
                    guesses.note_guesses(mentioned, modules, self._scope)
                    self._sieve.take(self._journal.news())
        # Guesses are made again for each call, so they don't stand in the way of sharing.
        self._guessed = 0 if inherited else len(self._sieve.events)

    def ignores(self, path: str) -> bool:
        return self._scope.ignores(self._scope.canonical(path))

    def catch_up(self) -> None:
        """Read what the call has done so far, for the two questions below."""
        self._news += self._journal.news()

    def has_opened_to_write(self) -> bool:
        """Whether the call may have left a file open, other than one whose appends are seen."""
        return any(op in (Op.CREATE, Op.UPDATE) for op, _, _ in self._news) or opens_untapped(
            self._news
        )

    def may_have_left_programs(self) -> bool:
        """Whether the call has started a process, and none that serves connections."""
        ops = {op for op, _, _ in self._news}
        return Op.FORK in ops and Op.LISTEN not in ops

    def end(self) -> Observation:
        recorder.sink = None
        sieve = self._sieve
        sieve.take([*self._news, *self._journal.news(), *appends.events()])
        self._news.clear()
        self._events += sieve.count
        self._libraries |= sieve.libraries
        self._imported |= {portable_import(name) for name in sieve.imported}
        if not recorder.traced:
            clients = guesses.NETWORK_CLIENTS & self._libraries
            sieve.uncheckable.update(Uncheckable("connection", name) for name in clients)
        names = sieve.env.union(self._declared_env)
        before, search_path = self._original if names or sieve.events else ({}, [])
        return Observation(
            events=sieve.events,
            appended=appended_by(sieve.events) if sieve.events else {},
            env={name: value_of(name, before) for name in sorted(names)},
            reads=list(sieve.reads),
            uncheckable=sorted(sieve.uncheckable),
            search_path=search_path if sieve.events else [],
            libraries=sorted(self._libraries),
            imported=sorted(self._imported),
            watched_seconds=sieve.seconds + sieve.count * _SECONDS_PER_EVENT,
            shareable=self._left_no_trace(),
            spawned_python=sieve.spawned_python,
        )

    def muted(self) -> AbstractContextManager[None]:
        """What this thread does meanwhile is Stepwell's own doing."""
        return recorder

    def surround_imports(self, manager: AbstractContextManager[None]) -> None:
        recorder.around_imports.append(manager)

    @functools.cached_property
    def _original(self) -> tuple[dict[str, str], list[str]]:
        """The variables as the call found them, and the folders of their PATH."""
        before = {os.fsdecode(name): os.fsdecode(value) for name, value in self._before.items()}
        before.pop("PYTHONPATH", None)
        if self._search_path is not None:
            before["PYTHONPATH"] = self._search_path
        return before, os.get_exec_path(before)

    def _left_no_trace(self) -> bool:
        sieve = self._sieve
        return (
            not (sieve.uncheckable or sieve.reads or sieve.forked)
            and all(op in APPENDING for op, _, _ in sieve.events[self._guessed :])
            and not opens_untapped(sieve.events)
            and sieve.env.issubset(self._declared_env)
            and self._events < BUSY
            and self._environ == self._before
            and self._process == _process_state()
            and not _has_children()
        )


class OuterStep:
    """A step that calls `sw.run` reports the reads of the inner steps through this, as its own.

    Paths are relative to the root of the inner run's project.
    """

    def __init__(self, root: Path, note: Callable[[str, tuple[str, ...]], None]) -> None:
        self._root = root
        # It reports a read by its kind and subject, and the step's monitor looks up the state.
        self.note = note

    def open(self, path: str) -> None:
        """Report that the step has read a file."""
        recorder.run(recorder.paths.note, Op.READ, self._locate(path))

    def exists(self, path: str) -> None:
        """Report that the step has asked whether a path exists."""
        recorder.run(recorder.paths.note, Op.LOOK, self._locate(path))

    def stat(self, path: str, follow: bool = True) -> None:
        """Report that the step has looked at a file's size, or without `follow` at a link."""
        op = Op.STAT if follow else Op.LSTAT
        recorder.run(recorder.paths.note, op, self._locate(path), follow)

    def list(self, folder: str, pattern: str = "") -> None:
        """Report that the step has listed a folder, or only the names that match a pattern."""
        if pattern:
            recorder.emit(Op.MATCH, self._locate(folder), [pattern])
        recorder.run(recorder.paths.listed, self._locate(folder))

    def read_variable(self, name: str) -> None:
        """Report that the step has read a variable."""
        recorder.emit(Op.ENV, name)

    def _locate(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._root, path))


def portable_import(imported: str) -> str:
    module, colon, name = imported.partition(":")
    return portable_name(module) + colon + name


def _process_state() -> tuple[Any, ...]:
    try:
        return os.getcwd(), _thread._count(), sys.path.copy()
    except FileNotFoundError:
        return (object(),)


def _has_children() -> bool:
    if not hasattr(os, "waitid"):  # macOS before Python 3.13
        return "multiprocessing.spawn" in sys.modules
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
