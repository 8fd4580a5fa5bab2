"""The state that each call of a run sees.

The driver and its forks have the state at the end of the pipeline's body. A call's own state is
a list of edits away from that, and after those come the changes of dynamic pipelines' bodies.
"""

import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from stepwell.authoring.context import current_task
from stepwell.authoring.definitions import defined
from stepwell.fingerprint.code.facts import digest_of
from stepwell.fingerprint.files import digest_bytes
from stepwell.fingerprint.settings import option_parts
from stepwell.fingerprint.state import imports, process
from stepwell.fingerprint.state.imports import Import, log, working_folder
from stepwell.fingerprint.state.objects import Edit, Mark, apply_edits
from stepwell.fingerprint.state.process import (
    CONTEXTS,
    DATABASES,
    FOLDER,
    PATCHES,
    SYS,
    VARIABLES,
    WARNINGS,
    Settings,
)
from stepwell.fingerprint.state.reach import Reach, script_sources
from stepwell.fingerprint.state.recording import Moment, Recorder
from stepwell.fingerprint.state.snapshots import Snapshot
from stepwell.fingerprint.values.names import origin, portable_name
from stepwell.model.errors import UsageError
from stepwell.model.graph import Callee


class Loss(NamedTuple):
    """An entry, or a whole object, that a call can't get as it was at that call."""

    holder: Any
    key: Any
    message: str


class State(NamedTuple):
    """The way from one state to another."""

    edits: list[Edit]
    settings: Settings
    losses: list[Loss]


class States:
    """`has_entry` says that other processes import the pipeline's file, as for `stepwell run`."""

    def __init__(self, root: Path, *, has_entry: bool) -> None:
        self.root = str(root)
        self.has_entry = has_entry
        self.is_nested = bool(current_task().store)  # then no record tells what imports had made
        self.lock = threading.RLock()  # held while the driver is in the state of a call
        self.script: Reach | None = None  # of the code that has called `sw.run`
        self.start: Settings = {}  # what another process has after importing the project
        self.final: Settings = {}
        self.carried = False  # this process has taken over the state of one call
        self.carried_parts: dict[str, str] = {}
        self.carried_folder = ""
        self._of_script: Settings = {}  # what it may have set before the body began
        self._states: list[State] = []
        self._recorder: Recorder | None = None
        self._parent: Callee | None = None
        self._changes: list[bytes] = []  # of a dynamic pipeline's body, at each of its moments
        self._launch_folder = ""  # where a script was started, unless it chooses its own folder

    @contextmanager
    def recording(self, body: object, arguments: Iterable[object]) -> Iterator[None]:
        """Enter it around the body of the pipeline that is run."""
        packages = {
            str(each.__module__).partition(".")[0]
            for each in defined()
            if "-packages/" in each._where
        }
        imports.installed_packages.update(each for each in packages if origin(each) == "library")
        if not self.has_entry:
            log.catch_up()
            self.script = Reach([], script_sources())
            self._of_script = process.read_named(self.script)
        recorder = self._recorder = Recorder(body, arguments, lambda: len(log.imports))
        self.start = recorder.start.settings
        log.spelled |= recorder.names.union(self.script.names if self.script else ())
        is_elsewhere = self.script and log.first_folder != self.root
        if self.script and is_elsewhere and not _chooses_folder(self.script.names | recorder.names):
            self._launch_folder = log.first_folder
        if self.has_entry:
            loaded = frozenset(imports.project_namespaces())
            log.imports[:] = [Import("", self.root, loaded, recorder.start.snapshot, [])]
            recorder.start = recorder.start._replace(imports=1)
        was_on, log.is_on = log.is_on, True
        try:
            yield
        finally:
            self._recorder, log.is_on = None, was_on
        recorder.close()
        self.final = recorder.settings()
        self._states = [self._way_back(recorder, moment) for moment in recorder.moments]

    @contextmanager
    def recording_dynamic(
        self, parent: Callee, body: object, arguments: Iterable[object], *, undo: bool = False
    ) -> Iterator[None]:
        """Enter it around a dynamic pipeline's body. `undo` is for a plan, made in the driver."""
        with ExitStack() as stack:
            if undo:
                state = stack.enter_context(self.entered(parent))
                stack.callback(process.write_settings, self._undoing(state.settings))
                self._write(state.settings)
            recorder = self._recorder = Recorder(body, arguments, lambda: 0)
            self._parent, self._changes = parent, []
            try:
                yield
            finally:
                self._recorder = self._parent = None
                if undo:
                    recorder.close()
                    snapshot, settings, _ = recorder.start
                    apply_edits(snapshot.undo(recorder.changed_leaves(snapshot))[0])
                    process.write_settings(process.changes_between(recorder.settings(), settings))

    def at_call(self, function: object) -> tuple[int, tuple[bytes, ...]]:
        """Return the `state` and the `changes` of a callee that is called now."""
        recorder, parent = self._recorder, self._parent
        if recorder is None:
            return -1, ()
        number = recorder.at_call(function)
        if parent is None:
            return number, ()
        if number == len(self._changes):
            from stepwell.fingerprint.state.changes import dump_changes

            self._changes.append(dump_changes(self.root, recorder))
        own = self._changes[number]
        return parent.state, (*parent.changes, own) if own else parent.changes

    def changes_by_now(self) -> bytes:
        """Return what the dynamic pipeline that is being recorded has changed so far."""
        assert self._recorder
        self._recorder.close()
        self.at_call(None)
        return self._changes[-1]

    def anchored(self, path: str) -> str:
        """Turn a path that the body gives now into one that starts at the root."""
        folder = self._folder(working_folder())
        if folder == self.root or "://" in path or path.startswith("~") or not self._recorder:
            return path
        return os.path.join(self._relative(folder), path)

    def is_final(self, callee: Callee) -> bool:
        """Whether a call's objects are as the driver has them."""
        state = self._state_of(callee)
        return not (callee.changes or state.edits or state.losses or SYS in state.settings)

    def enter(self, callee: Callee) -> list[Edit]:
        """Give this process the state of a call, for good. Return the edits that it took."""
        if self.carried:
            os.chdir(self.carried_folder)
            return []
        state = self._apply(callee)[0]
        self._write(state.settings)
        return state.edits

    @contextmanager
    def entered(self, callee: Callee) -> Iterator[State]:
        """Give the project's objects, and `sys`, the state of a call for a while.

        The other settings stay as they are, since the driver's threads rely on them.
        """
        with self.lock:
            state, undo = self._apply(callee)
            own = {SYS: state.settings[SYS]} if SYS in state.settings else {}
            process.write_settings(own)
            try:
                yield state
            finally:
                process.write_settings({group: self.final[group] for group in own})
                for edits in reversed(undo):
                    apply_edits(edits)

    def variables_of(self, callee: Callee, for_job: bool) -> dict[str, str | None]:
        """The variables that the body has given a call, and that the driver's own don't tell."""
        state = self._state_of(callee)
        if callee.changes:
            with self.entered(callee) as state:
                pass
        values = state.settings.get(VARIABLES, {})
        if for_job:
            start, final = ({VARIABLES: each[VARIABLES]} for each in (self.start, self.final))
            values = process.changes_between(start, final).get(VARIABLES, {}) | values
        return {
            os.fsdecode(n): None if v is Mark.ABSENT else os.fsdecode(v) for n, v in values.items()
        }

    def folder_of(self, settings: Settings) -> str:
        """The working folder of a call that has these settings."""
        found = settings.get(FOLDER) or self.final.get(FOLDER)
        return self._folder(found[""]) if found else self.root

    def changes_since_import(self, settings: Settings) -> Settings:
        """What a process that has only imported the project lacks of these settings of a call."""
        call, start = self._of_call(settings), self.start
        if self.script:
            call = process.merged(self._of_script, call)
            # Another process's import would set again what the script has deleted.
            deleted = dict.fromkeys(log.imported_variables - call[VARIABLES].keys(), b"")
            start = {VARIABLES: deleted | log.first_variables, SYS: {"recursion": 1000}}
        changes = process.changes_between(start, call)
        # That an attribute is missing only matters if the import has made it.
        known = self.start[PATCHES]
        changes[PATCHES] = {
            name: value
            for name, value in changes.get(PATCHES, {}).items()
            if value is not Mark.ABSENT or known.get(name, value) is not Mark.ABSENT
        }
        return changes

    def parts(
        self, settings: Settings, conceal: Callable[[str], str]
    ) -> tuple[dict[str, str], dict[str, object]]:
        """What counts of a call's settings: parts of a code print, and values that need one."""
        if self.carried or not self.final:
            return self.carried_parts, {}
        changes = self.changes_since_import(settings)
        parts = option_parts(changes)
        if (folder := self.folder_of(settings)) != self.root:
            parts[FOLDER_PART] = digest_of(self._relative(folder))
        if any(
            action == "error" and each is True
            for (action, *_), each in changes.get(WARNINGS, {}).items()
        ):
            filters = [entry for entry, each in changes[WARNINGS].items() if each is True]
            parts["global:warnings.<filters>"] = digest_of(filters)
        if databases := changes.get(DATABASES):
            digests = map(digest_bytes, databases.values())
            parts["global:sqlite3.<databases in memory>"] = digest_of(list(digests))
        call = self._of_call(settings)
        call[CONTEXTS] = self._of_script.get(CONTEXTS, {}) | call[CONTEXTS]
        named = (call[group].items() for group in process.NAMED)
        values = {
            f"global:{name.replace(':', '.')}": each for group in named for name, each in group
        }
        # The driver's own variables are checked as reads. These differ from call to call.
        for name, value in settings.get(VARIABLES, {}).items():
            parts[f"env:{os.fsdecode(name)}"] = conceal(ascii(value))
        return parts, {name: None if each is Mark.ABSENT else each for name, each in values.items()}

    def _undoing(self, settings: Settings) -> Settings:
        """Return the changes that lead from a call's settings back to the driver's."""
        back = process.changes_between(self._of_call(settings), self.final)
        return {**back, FOLDER: self.final[FOLDER]}

    def _state_of(self, callee: Callee) -> State:
        return self._states[callee.state] if callee.state >= 0 else _UNCHANGED

    def _of_call(self, settings: Settings) -> Settings:
        call = process.merged(self.final, settings)
        for group in settings.keys() - {PATCHES}:
            call[group] = {n: v for n, v in call[group].items() if v is not Mark.ABSENT}
        return call

    def _write(self, settings: Settings) -> None:
        process.write_settings({**settings, FOLDER: {"": self.folder_of(settings)}})

    def _apply(self, callee: Callee) -> tuple[State, list[list[Edit]]]:
        if self.carried:
            return _UNCHANGED, []
        edits, settings, losses = self._state_of(callee)
        undo = [apply_edits(edits)]
        for data in callee.changes:
            from stepwell.fingerprint.state.changes import load_changes

            more = State(*load_changes(data, self.root))
            undo.append(apply_edits(more.edits))
            edits, losses = [*edits, *more.edits], [*losses, *more.losses]
            settings = process.merged(settings, more.settings)
        return State(edits, settings, losses), undo

    def _way_back(self, recorder: Recorder, moment: Moment) -> State:
        edits: list[Edit] = []
        losses: list[Loss] = []
        # A module that the body imported later would have been new to a call that imports it.
        for snapshot in [
            *(each.snapshot for each in log.imports[moment.imports :]),
            moment.snapshot,
        ]:
            undone, lost = snapshot.undo(recorder.changed_leaves(snapshot))
            if snapshot is not moment.snapshot:
                undone = [each for each in undone if not moment.snapshot.covers(*each[:2])]
            edits += undone
            losses += (Loss(leaf, Mark.WHOLE, _in_place(snapshot, leaf)) for leaf in lost)
        return State(edits, process.changes_between(self.final, moment.settings), losses)

    def _folder(self, folder: str) -> str:
        return self.root if folder == self._launch_folder else folder

    def _relative(self, folder: str) -> str:
        return (
            os.path.relpath(folder, self.root) if Path(folder).is_relative_to(self.root) else folder
        )


FOLDER_PART = "global:os.<working folder>"
_UNCHANGED = State([], {}, [])


def _in_place(snapshot: Snapshot, leaf: object) -> str:
    return (
        f"the pipeline's body changes the {type(leaf).__name__} in {snapshot.name_of(leaf)} "
        "in place after this call, and no copy of it was kept"
    )


def _chooses_folder(names: set[str]) -> bool:
    """A `chdir` may come before Stepwell is imported, or go to the folder that is current."""
    if "chdir" in names:
        return True
    return any(
        re.search(r"(?m)^(os\.)?chdir\(", source_of(name)) for name in imports.project_namespaces()
    )


def source_of(module: str) -> str:
    namespace = vars(sys.modules[module])
    if isinstance(cells := namespace.get("_ih"), list):
        return "\n".join(cells)
    try:
        return Path(namespace.get("__file__") or "").read_text(errors="replace")
    except OSError:
        return ""


def reached_by(function: object, parts: Iterable[str]) -> Snapshot:
    """Take a snapshot of the objects that the parts of a function's code print stand for."""
    names: Mapping[str, set[str]] = defaultdict(set)
    for part in parts:
        words = part.partition(":")[2].split(".")
        for length in range(1, len(words)):
            names[".".join(words[:length])].add(words[length])
    snapshot = Snapshot(into_steps=True)
    for module in sorted(imports.project_namespaces(), key="__main__".__eq__):
        if found := names.get(portable_name(module)):
            snapshot.add_globals(module, found)
    snapshot.add_objects([function])
    return snapshot


def spared_by(state: State) -> Callable[[dict[str, Any], str], bool] | None:
    """Return a test for the globals that a state leaves alone. None says that it may move any."""
    if "path" in state.settings.get(SYS, {}):
        return None
    holders = {id(edit.holder) for edit in state.edits}
    rebound = {(id(vars(e.holder)), e.key) for e in state.edits if type(e.holder) is ModuleType}

    def is_kept(namespace: dict[str, Any], name: str) -> bool:
        snapshot = Snapshot(into_steps=True)
        snapshot.add_objects([namespace.get(name)])
        return (id(namespace), name) not in rebound and holders.isdisjoint(snapshot.places)

    return is_kept


def check_losses(state: State, function: object, parts: Iterable[str]) -> None:
    """Refuse a call that reaches something which can't be as it was at that call."""
    if state.losses:
        name = getattr(function, "__name__", type(function).__name__)
        reached = reached_by(function, parts)
        for holder, key, message in state.losses:
            if reached.covers(holder, key):
                raise UsageError(
                    f"'{name}' can't get the state that it is called with: {message}",
                    "Pass the value to the step as an argument, or give the global a new object "
                    "each time. Open a connection or a file inside the step.",
                )
