"""What all hooks in a process share: where events go, and whose code is asking."""

from __future__ import annotations

import os
import sys
from _thread import _local
from collections.abc import Callable
from os import access as _access
from types import FrameType
from typing import Any

from .journal import MUTE, UNMUTE, Op
from .paths import Emit, PathEvents, path_of, tidy
from .places import is_users_code

Handlers = dict[str, Callable[..., object]]  # by audit event


class _Thread(_local):
    muted = 0  # Stepwell or the import system is at work
    inside = False  # a hook is at work
    loading = False  # muted until the module's code starts to run


class Recorder:
    """Hooks do nothing while there is no `sink`."""

    def __init__(self) -> None:
        self.sink: Emit | None = None
        self.traced = False  # the kernel reports calls on paths, so hooks needn't
        self.code_is_tracked = True  # false in a child that runs a script of its own
        self.libraries_count = False  # true while a project module's statement is the reader
        self.is_project: Callable[[str], bool] = is_users_code
        self.around_imports: list[Any] = []  # context managers, entered while each module loads
        self.thread = _Thread()
        self.paths = PathEvents(self.emit)

    def listening(self) -> bool:
        thread = self.thread
        return self.sink is not None and not thread.muted and not thread.inside

    def emit(self, op: str, subject: str, detail: Any = None) -> None:
        if self.sink is not None:
            self.sink(op, subject, detail)

    def note_read(self, kind: str, subject: str, found: Any) -> None:
        """Report a read of a `MachineKind`. `found` is text, a number, None or a tuple of those.

        A subject that is a path must be absolute.
        """
        self.emit(Op.NOTE, subject, (kind, found))

    def run(self, hook: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Call a hook, out of sight of the others."""
        self.thread.inside = True
        try:
            hook(*args, **kwargs)
        except (TypeError, ValueError, FileNotFoundError):
            pass  # bad arguments or no working folder: the real call will say so
        finally:
            self.thread.inside = False

    def mute(self) -> None:
        self.thread.muted += 1
        if self.traced and self.thread.muted == 1:
            _access(MUTE, os.F_OK)

    def unmute(self) -> None:
        self.thread.muted -= 1
        if self.traced and not self.thread.muted:
            _access(UNMUTE, os.F_OK)

    def __enter__(self) -> None:
        self.mute()

    def __exit__(self, *_: object) -> None:
        self.unmute()

    def runs_project(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        if file.startswith("<") and not file.startswith("<frozen "):
            file = frame.f_globals.get("__file__") or file  # generated, as for a dataclass
        return self.is_project(file)

    def asker(self, go_betweens: frozenset[str] = frozenset()) -> FrameType | None:
        """The project code that made this call, directly or through the given packages."""
        frame: FrameType | None = caller()
        while frame is not None:
            if self.runs_project(frame):
                return frame
            module = module_of(frame)
            if module not in go_betweens and module.partition(".")[0] not in go_betweens:
                return None
            frame = outside(frame.f_back)
        return None


def outside(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def caller() -> FrameType | None:
    """The innermost frame that isn't a hook's."""
    return outside(sys._getframe(1))


def module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def absolute(path: Any, dir_fd: int | None = None) -> str:
    """The path that an argument names. Raises ValueError for a descriptor that has none."""
    if isinstance(path, int):
        name = path_of(path)
    else:
        name = os.fsdecode("." if path is None else path)
        if not name.startswith("/"):
            base = os.getcwd() if dir_fd is None or dir_fd < 0 else path_of(dir_fd)
            name = f"{base}/{name}" if base and name else None
    if name is None:
        raise ValueError(path)
    return tidy(name)


recorder = Recorder()
