"""This module finds out all that loading some code has depended on, so that it can be skipped.

A needless import costs little, so the answer is cautious. A file counts by its times and not by its
content, and anything that can't be checked that way is an obstacle.
"""

import os
import random
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from os.path import dirname
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from stepwell.fingerprint.files import digest_of, is_settled
from stepwell.fingerprint.generators import generators_among, global_generators
from stepwell.model.entropy import unseeded_generators
from stepwell.observe.hooks import timers
from stepwell.observe.hooks.journal import Event, Op
from stepwell.observe.hooks.patches import Patches
from stepwell.observe.hooks.paths import FILE, FOLDER, PathEvents, State, is_noise, look
from stepwell.observe.hooks.recorder import has_flag, is_library, module_of, recorder
from stepwell.observe.machine import is_log
from stepwell.observe.network import is_service
from stepwell.observe.scope import PathScope
from stepwell.observe.shared_libraries import may_count
from stepwell.reuse.imports import hooked
from stepwell.reuse.kinds import HostName, PluginGroup
from stepwell.reuse.path_states import (
    PASSING_VARIABLES,
    PathStates,
    digest_of_listing,
    modules_in,
    type_in,
)

if TYPE_CHECKING:
    from stepwell.observe.linux.self_tracer import SelfTracer


_READS = frozenset(
    {Op.READ, Op.UPDATE, Op.STAT, Op.LSTAT, Op.LOOK, Op.MENTION, Op.EXECUTE, Op.LIST}
)
_STATS = (Op.STAT, Op.LSTAT)
_WRITES = frozenset({Op.CREATE, Op.APPEND, Op.REMOVE, Op.MKDIR, Op.ARRIVE, Op.CHMOD, Op.TEMPORARY})
_ON_PATHS = _READS | _WRITES | {Op.PROBE, Op.ASK}
# These modules stand between a call and the sink that hears of it.
_RELAYS = (__name__, hooked.__module__, "stepwell.observe.hooks.", "stepwell.model.entropy")
_OWN_RELAYS = frozenset({__name__, hooked.__module__, "os", "_collections_abc", "collections.abc"})
_GAUGES = ("/proc/meminfo", "/proc/loadavg", "/proc/uptime")
_MOST_OPENS = 1000  # Tracing more would cost each import more than most take.
_OUTWARD = {
    Op.CONNECT: "it connects to",
    Op.LISTEN: "it listens at",
    Op.FORK: "it starts a process",
}


class LoadWatch:
    """This watches a block with the Python hooks, and with a tracer for what compiled code reads.

    The tracer pauses while the standard library is imported, or a library that only stamps.
    """

    def __init__(self, root: Path, *, gives_up: bool = False) -> None:
        """With `gives_up`, the first obstacle ends the tracing."""
        self._gives_up = gives_up
        self.obstacle = ""  # If this isn't empty, it says why loading can't be skipped.
        self.is_uncheckable = False  # Loading has also read something that `paths` can't show.
        self.paths = PathStates()
        self.sought: set[str] = set()  # The last parts of the names of modules go here,
        self.folders: set[str] = set()  # and the folders in which they were looked for.
        self.unknown: set[str] = set()  # The tracer has followed the imports of these libraries.
        # The imports of known libraries have set these variables.
        self.set_by_libraries: set[tuple[str, str]] = set()
        self._variables: set[tuple[str, str]] = set()
        self._scope = PathScope(root, ())
        self._began = time.time_ns()
        self._tracer: SelfTracer | None = None
        self._is_trusted = False  # An import is under way for which the tracer pauses.
        self._events: list[Event] = []
        self._of_imports: list[Event] = []  # Those imports have made these.
        self._ensured: set[str] = set()  # These folders and logs may or may not have been there.
        self._excused_forks = self._excused_draws = self._opens = 0
        self._marks: dict[str, object] = {}
        self._object_marks: list[tuple[Any, object]] = []  # An import has made these generators.
        self._stack = ExitStack()

    def start(self) -> None:
        """Begin to watch. Call it before any thread is started."""
        self._umask = _umask()
        try:
            if sys.platform != "linux":
                raise OSError("tracing needs Linux")
            from stepwell.observe.linux.self_tracer import SelfTracer

            self._tracer = SelfTracer()
        except OSError as error:
            self.refuse(f"it can't be traced ({error})")
            return
        self._patches = self._stack.enter_context(hooked(Path(self._scope.root), self._take))
        self._hook_chance(self._patches)
        self._hook_machine(self._patches)
        recorder.import_watch = self
        self._stack.callback(setattr, recorder, "import_watch", None)
        self._mark_generators()

    def stop(self, own: Iterable[Path] = ()) -> None:
        """Stop watching, and work out `paths`. Nothing counts in the folders that are `own`."""
        tracer, self._tracer = self._tracer, None
        if tracer is None:
            return
        with recorder:
            traced = tracer.stop()
            self._check_generators()
        self._stack.close()
        if traced is None:
            self.refuse("its tracer has been disturbed")
        elif _umask() != self._umask:
            self.refuse("it sets the umask")
        else:
            self._sum_up(traced, tuple(f"{each}/" for each in own))

    def tracing(self) -> AbstractContextManager[None]:
        """Enter this wherever the project's code may run. Stepwell's other work is left out."""
        return self._tracing(True)

    def refuse(self, obstacle: str, *, is_read: bool = True) -> None:
        self.obstacle = self.obstacle or obstacle
        self.is_uncheckable |= is_read
        if self._gives_up and self._tracer:
            self._tracer.pause(True)

    def add_file(self, path: str) -> None:
        """Count a file that was read at some time since the watch began."""
        state = self.paths.stamps.setdefault(path, look(path))
        if state and not is_settled(state[3], self._began):
            self.refuse(f"{path} has only just changed", is_read=False)

    def add_modules(self) -> None:
        """Count the modules that could be found under the names that have been sought."""
        self.paths.sought = sorted(self.sought)
        for folder in self.folders.union(map(os.path.abspath, sys.path)):
            if not is_noise(folder) and not os.path.isfile(folder):
                found = modules_in(folder, self.sought)
                self.paths.module_folders[folder] = digest_of(found)
                for name in (each for each in found if not each.endswith("/")):
                    self.add_file(f"{folder}/{name}")
            elif folder in sys.path:
                self.add_file(folder)

    @contextmanager
    def seeking(self, name: str, folders: Iterable[str] | None) -> Iterator[None]:
        """The import system enters this while it looks for a module."""
        with self._tracing(False):
            searched = [os.path.abspath(e) for e in folders or sys.path if isinstance(e, str)]
            if own := [each for each in searched if not is_noise(each)]:
                self.sought.add(name.rpartition(".")[2])
                self.folders.update(own)
            yield

    @contextmanager
    def loading(self, spec: Any) -> Iterator[None]:
        """The import system enters this while a module runs."""
        package, was_trusted = spec.name.partition(".")[0], self._is_trusted
        if "/" in str(spec.origin) and recorder.is_project(spec.origin):
            is_trusted = False
        else:
            is_ours = package == "stepwell" or package in sys.stdlib_module_names
            is_trusted = was_trusted or is_ours or has_flag(package, "only_stamps")
            self.unknown.update(() if is_trusted else [package])
        if is_trusted == was_trusted:
            yield
            return
        self._trust(is_trusted)
        try:
            with self._tracing(not is_trusted):
                yield
        finally:
            self._trust(was_trusted)

    def _trust(self, is_trusted: bool) -> None:
        (self._check_generators if is_trusted else self._mark_generators)()
        self._is_trusted = is_trusted
        with recorder:
            before, self._variables = self._variables, {*os.environ.items()}
        self.set_by_libraries.update(() if is_trusted else self._variables - before)

    @contextmanager
    def _tracing(self, is_on: bool) -> Iterator[None]:
        if (tracer := self._tracer) is None:
            yield
            return
        was_paused = tracer.is_paused
        tracer.pause(not is_on or (self._gives_up and bool(self.obstacle)))
        try:
            yield
        finally:
            tracer.pause(was_paused or (self._gives_up and bool(self.obstacle)))

    def _hook_chance(self, patches: Patches) -> None:
        def drawn(*_: object, **__: object) -> None:
            if not self._is_trusted and _is_for_project(sys._getframe(1)):
                self.refuse("it takes random numbers from the system", is_read=False)

        def drawn_bytes(*_: object) -> None:
            self._excused_draws += bool(self._tracer and not self._tracer.is_paused)
            drawn()

        def seeded(_: object, a: object = None, *__: object, **___: object) -> None:
            self._check_generators()
            if a is None:
                drawn()

        patches.precede(os, "urandom", drawn_bytes)
        patches.precede(random, "_urandom", drawn_bytes)
        patches.on_call(random, "seed", seeded)
        patches.on_call(uuid, "uuid1", drawn)

    def _hook_machine(self, patches: Patches) -> None:
        def opened(paths: PathEvents, path: str, flags: int) -> State:
            self._opens += not is_noise(path)
            if path in _GAUGES and not self._is_trusted:
                self.refuse(f"it reads {path}", is_read=False)
            elif self._opens == _MOST_OPENS:
                self.refuse("it opens too many files", is_read=False)
            return usual(paths, path, flags)

        def asked(*_: object) -> None:
            if recorder.asker(_OWN_RELAYS):
                self.refuse("it asks about its process or the machine's load")

        def timed(*_: object) -> None:
            frame = None if self._is_trusted else recorder.asker(_OWN_RELAYS)
            if frame and not timers.is_timer_or_stamp(frame):
                self.refuse("it takes a value from a timer", is_read=False)

        def asked_for_space(*_: object, **__: object) -> None:
            if not self._is_trusted:
                self.refuse("it asks for the free space", is_read=False)

        usual = PathEvents.opened
        patches.replace(PathEvents, "opened", opened)
        patches.precede(os, "statvfs", asked_for_space)
        for name in ("getpid", "getppid", "getloadavg", "times"):
            patches.precede(os, name, asked)
        for name in timers.TIMERS:
            patches.precede(time, name, timed)

    def _mark_generators(self) -> None:
        with recorder:
            for name, generator in global_generators().items():
                module, function = generator.seeder
                if name not in self._marks and hasattr(sys.modules.get(module), function):
                    self._patches.on_call(sys.modules[module], function, self._check_generators)
                self._marks[name] = generator.mark()
            made = generators_among([*unseeded_generators()])
            self._object_marks = [(each, each.mark()) for each in made]

    def _check_generators(self, *_: object, **__: object) -> None:
        """Notice a draw that no seed has decided, before a seed hides it."""
        with recorder:
            for name, generator in () if self._is_trusted else global_generators().items():
                mark = generator.mark()
                if self._marks.get(name, mark) != mark and not generator.is_seeded():
                    self.refuse(f"it draws from {name} without a seed", is_read=False)
            for each, mark in () if self._is_trusted else self._object_marks:
                if each.mark() != mark and each.source in unseeded_generators():
                    self.refuse("it draws from a library's generator without a seed", is_read=False)

    def _take(self, op: str, subject: str, detail: Any) -> None:
        if not self._is_trusted and self._tracer and self._tracer.is_paused and op in _ON_PATHS:
            return  # Another thread's calls are still traced.
        if self._is_trusted:
            if op in _ON_PATHS:
                self._of_imports.append((op, subject, detail))
        elif op in _ON_PATHS:
            self._events.append((op, subject, detail))
            if _is_upkeep(op, sys._getframe(1)):
                self._ensured.add(subject)
        elif op == Op.FORK and not _is_for_project(sys._getframe(1)):
            self._excused_forks += 1
        elif op == Op.UNCHECKABLE and detail != "process":
            self.refuse(f"it uses {subject}")
        elif op == Op.NOTE and detail[0] not in (HostName.name, PluginGroup.name):
            self.refuse(f"it looks up {subject}")
        elif op == Op.ENV and subject in PASSING_VARIABLES and recorder.asker(_OWN_RELAYS):
            self.refuse(f"it reads the variable {subject}")

    def _sum_up(self, traced: list[Event], own: tuple[str, ...]) -> None:
        for op, subject, _ in traced:
            self._excused_forks -= op == Op.FORK
            self._excused_draws -= op == Op.NOTE
            if op == Op.NOTE and self._excused_draws < 0:
                self.refuse("compiled code takes random numbers from the system", is_read=False)
            elif op == Op.UNCHECKABLE:
                self.refuse(f"it uses {subject}")
            elif op in _OUTWARD and (
                self._excused_forks < 0 or not (op == Op.FORK or is_service(subject))
            ):
                self.refuse(f"{_OUTWARD[op]} {subject}".strip())
        # A library's import writes to its caches, and lists them.
        cached = {path for op, path, _ in self._of_imports if op in _WRITES or op == Op.LIST}
        events = [*self._events, *traced, *(e for e in self._of_imports if e[1] not in cached)]
        stamped = self._stamped(traced)
        ensured = self._ensured - {path for op, path, _ in self._events if op == Op.ASK}
        for op, path, detail in events:
            if op in (Op.PROBE, Op.ASK) or op not in _ON_PATHS or f"{path}/".startswith(own):
                continue
            if "/.stepwell/" in path:
                self.refuse("it looks into the store")
            elif path in ensured and is_log(path) and op in (Op.APPEND, Op.STAT):
                continue  # A log tells what has really run.
            elif path in ensured and op in (Op.MKDIR, Op.STAT, Op.LOOK) and os.path.isdir(path):
                self.paths.types[path] = FOLDER
            elif not self._scope.ignores(self._scope.canonical(path)):
                self._add(op, path, detail, is_stamped=op in _STATS and path in stamped)
            elif (op == Op.READ and may_count(path)) or (op in _READS and self._is_model(path)):
                self._add(op, path, detail, is_stamped=False)

    def _is_model(self, path: str) -> bool:
        return self._scope.is_cached_model(path) or self._scope.lists_models(path)

    def _stamped(self, traced: list[Event]) -> set[str]:
        """Find the paths of which more than the type may have been asked."""
        probes = Counter(path for op, path, _ in self._events if op == Op.PROBE)
        looks = Counter(path for op, path, _ in self._events if op == Op.STAT)
        # A folder's times move with each output, and only `os.scandir` has a native use for them.
        listed = {path for op, path, _ in self._events if op == Op.LIST}
        looks |= Counter(path for op, path, e in traced if op == Op.STAT and type_in(e) != FOLDER)
        entries = Counter(e[:2] for e in traced if e[0] in _STATS and dirname(e[1]) in listed)
        entries -= Counter(event[:2] for event in self._events)
        return set(looks - probes) | {path for _, path in entries}

    def _add(self, op: str, path: str, detail: Any, *, is_stamped: bool) -> None:
        paths, kind = self.paths, None if op == Op.LIST else type_in(detail)
        if op == Op.LIST:
            paths.listings.setdefault(path, digest_of_listing(detail))
        elif op == Op.MKDIR and kind == FOLDER:
            paths.types.setdefault(path, FOLDER)
        elif op in _WRITES:
            self.refuse(f"it writes {path}", is_read=False)
        elif op == Op.LSTAT and kind == FOLDER and not is_stamped:
            paths.real_folders.add(path)
        elif op == Op.LSTAT:
            paths.links.setdefault(path, detail)
        elif kind not in (None, FILE, FOLDER) and op in (Op.READ, Op.UPDATE):
            self.refuse(f"it reads {path}, which is no regular file")
        elif is_stamped or (kind == FILE and op not in (Op.STAT, Op.LOOK)):
            paths.stamps.setdefault(path, detail)
            self.add_file(path)
        else:
            paths.types.setdefault(path, kind)


def _is_for_project(frame: FrameType | None) -> bool:
    """Tell whether the project's code or an import has led here, and not Stepwell or a format."""
    while frame and (module := module_of(frame)):
        if recorder.runs_project(frame) or (
            is_library(module) and frame.f_code.co_name == "<module>"
        ):
            return True
        if module.startswith("stepwell.") and not module.startswith(_RELAYS):
            return False
        frame = frame.f_back
    return False


def _is_upkeep(op: str, frame: FrameType | None) -> bool:
    """Tell whether a folder is being made with `exist_ok`, or a handler is opening its log."""
    while frame and module_of(frame).startswith("stepwell."):
        frame = frame.f_back
    package = module_of(frame).partition(".")[0]
    if frame and op == Op.MKDIR and package in ("os", "pathlib"):
        return bool(frame.f_locals.get("exist_ok"))
    return op == Op.APPEND and package == "logging"


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask
