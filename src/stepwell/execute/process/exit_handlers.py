"""Sorts `atexit` handlers by whose they are.

| Registered                            | Runs                                   |
|---------------------------------------|----------------------------------------|
| by the project's import               | once, when the driver exits            |
| by a step                             | when the step ends, and is watched     |
| by a library's import in this process | when the process ends, after its value |
"""

import atexit
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from stepwell.observe.hooks.paths import STEPWELL, is_users_code
from stepwell.observe.rehearsal import rehearsal

_register = atexit.register
_rmtree = shutil.rmtree
_finalize: Any = weakref.finalize
_STOPPING = ("close", "stop", "flush", "shutdown")
_late: list[tuple[int, Callable[[], object]]] = []  # Each has the process that registered it.


@contextmanager
def second_import(root: Path, *, goes_on: bool = True) -> Iterator[None]:
    """Import a project whose top-level effects belong to another process, or to no run at all.

    Its files stay as they are, and its exit handlers don't run. `goes_on` says that tasks follow.
    """
    sorter = _HandlerSorter(repeats=True)
    atexit.register = sorter
    try:
        with rehearsal(root, goes_on=goes_on):
            yield
    finally:
        atexit.register, sorter.repeats = _register, False


class _HandlerSorter:
    """Stands in for `atexit.register`, and sorts each handler by the table above."""

    def __init__(self, repeats: bool) -> None:
        self.repeats = repeats  # The import repeats one that another process has made.

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(f"{STEPWELL}/observe/"):
            frame = frame.f_back
        removes_own = self.repeats and function is _rmtree and args and _is_fresh(args[0])
        if removes_own or function == _finalize._exitfunc:
            _register(function, *args, **kwargs)
        elif self.repeats and is_users_code(frame.f_code.co_filename) and not _stops(function):
            pass
        elif self.repeats or _is_a_librarys_own(frame):
            _late.append((os.getpid(), partial(function, *args, **kwargs)))
            if self.repeats:
                _register(function, *args, **kwargs)  # A job's process ends as usual.
        else:
            _register(_remove_tree if function is _rmtree else function, *args, **kwargs)
        return function


def _is_fresh(folder: Any) -> bool:
    """Tell whether it is named as `tempfile` names its folders, and so is this import's own."""
    parent, name = os.path.split(os.fsdecode(folder))
    return parent == tempfile.gettempdir() and name.startswith(tempfile.gettempprefix())


def _stops(function: Any) -> bool:
    """Tell whether it only ends a library's object, of which this process has its own."""
    code = getattr(function, "__code__", None)
    is_projects = code is not None and is_users_code(code.co_filename)
    return getattr(function, "__name__", "") in _STOPPING and not is_projects


def _is_a_librarys_own(caller: FrameType) -> bool:
    """Tell whether a library registers its own teardown, which the step's value must precede."""
    frame: FrameType | None = caller
    while frame and not is_users_code(frame.f_code.co_filename):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return caller.f_code.co_filename.startswith(STEPWELL)


def _remove_tree(*args: Any, **kwargs: Any) -> None:
    shutil.rmtree(*args, **kwargs)


def disown_handlers() -> None:
    """Leave the handlers that a fork has inherited to the process that registered them."""
    atexit._clear()
    for finalizer in list(_finalize._registry):
        finalizer.atexit = False
    _finalize._registered_with_atexit = False


class ExitHandlers:
    """Runs the exit handlers of a task process, each at its time. Make it before the first task."""

    def __init__(self, root: Path) -> None:
        self._root = root
        disown_handlers()
        atexit.register = _HandlerSorter(repeats=False)
        self._finalizers: list[Any] = []  # Project code has made these.
        make = _finalize.__init__

        def make_and_note(finalizer: Any, /, *args: Any, **kwargs: Any) -> None:
            make(finalizer, *(_remove_tree if a is _rmtree else a for a in args), **kwargs)
            if is_users_code(sys._getframe(1).f_code.co_filename):
                self._finalizers.append(finalizer)

        _finalize.__init__ = make_and_note
        _finalize._registered_with_atexit = True  # `run_late` sees to those of this process.

    def run_the_steps(self) -> bool:
        """Run the handlers that the step registered, and tell whether there were any."""
        for finalizer in (each for each in self._finalizers if each.atexit):
            _register(finalizer)
        self._finalizers.clear()
        if not atexit._ncallbacks():
            return False
        with _sparing(self._is_temporary):
            atexit._run_exitfuncs()
        atexit._clear()
        return True

    def run_late(self) -> None:
        for pid, handler in _late:
            if pid == os.getpid():
                _register(handler)
        _register(_finalize._exitfunc)
        with _sparing(lambda _: True):
            atexit._run_exitfuncs()

    def _is_temporary(self, path: Path) -> bool:
        return path.is_relative_to(tempfile.gettempdir()) and not path.is_relative_to(self._root)


@contextmanager
def _sparing(is_spared: Callable[[Path], bool]) -> Iterator[None]:
    """Keep handlers from removing folders, whose files the script's later steps may need."""

    def rmtree(path: Any, *args: Any, **kwargs: Any) -> None:
        if not is_spared(Path(os.fsdecode(path)).absolute()):
            _rmtree(path, *args, **kwargs)

    shutil.rmtree = rmtree  # type: ignore[assignment]
    try:
        yield
    finally:
        shutil.rmtree = _rmtree
