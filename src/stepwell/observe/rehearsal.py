"""This module runs a project's top-level code again, or for a plan, without harm to its files.

That code may empty a log or clear a folder, which by now holds what steps have written. So what
it writes to an existing file goes to a stand-in, and what it removes or renames stays.
"""

import fcntl
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepwell.observe import open_writers
from stepwell.observe.hooks.patches import Instead, Patches
from stepwell.observe.hooks.paths import FILE, look
from stepwell.observe.hooks.recorder import absolute, recorder
from stepwell.observe.scope import PathScope, ancestors

_OPENS = (("builtins", "open"), ("bz2", "_builtin_open"), ("tarfile", "bltn_open"))

# The code would have left these bytes in each file that it emptied, and None for a removal.
spared: dict[str, bytes | None] = {}


@contextmanager
def rehearsal(root: Path, *, goes_on: bool) -> Iterator[None]:
    """Protect existing files from the code in this block.

    With `goes_on`, the files that the code leaves open lead to the real ones afterwards.
    """
    sandbox, patches = _Sandbox(PathScope(root, ())), Patches()
    hooks: dict[str, Callable[..., Any]] = {"open": sandbox.os_open, "mkdir": sandbox.mkdir}
    hooks |= dict.fromkeys(("remove", "unlink", "rmdir"), sandbox.remove)
    hooks |= dict.fromkeys(("symlink", "link"), sandbox.link)
    hooks |= dict.fromkeys(("rename", "replace"), sandbox.rename)
    for name, hook in hooks.items():
        patches.precede(os, name, hook, Instead)
    patches.precede(io, "open", sandbox.open, Instead)
    for module, name in _OPENS:
        if module in sys.modules:
            patches.replace(sys.modules[module], name, io.open)
    open_writers.note_flushes(patches)
    try:
        yield
        open_writers.lend()
    finally:
        patches.undo()
        sandbox.close(goes_on)


class _Sandbox:
    """This takes over the calls that would change an existing file during a rehearsal.

    Each hook gets the real function, and calls it unless the call would do harm.
    """

    def __init__(self, scope: PathScope) -> None:
        self._scope = scope
        scope.ignores("/")  # The first answer opens files, so it must not come from a hook.
        self._own: set[str] = set()  # The code has made these, and so may change them.
        self._stand_ins: dict[str, str] = {}
        self._emptied: set[str] = set()
        self._removed: set[str] = set()
        self._folder = ""
        self._is_over = False  # A log handler keeps the `open` that it was made with.

    def open(self, call: Callable[..., Any], file: Any, *a: Any, **k: Any) -> Any:
        def opener(name: Any, flags: int) -> int:
            with recorder:
                return os.open(name, flags, 0o666)

        if self._is_over or k.get("opener"):
            return call(file, *a, **k)
        return call(file, *a, **k | {"opener": opener})

    def os_open(self, call: Callable[..., Any], path: Any, flags: int, *a: Any, **k: Any) -> Any:
        name = self._path(path, k.get("dir_fd"))
        if name and (self._would_harm(name, flags) or name in self._emptied):
            if flags & (os.O_TRUNC | os.O_EXCL) or self._is_removed(name):
                self._emptied.add(name)
            path = self._stand_in(name, copied=bool(flags & os.O_RDWR))
            flags &= ~os.O_EXCL
        return call(path, flags, *a, **k)

    def mkdir(self, call: Callable[..., Any], path: Any, *a: Any, **k: Any) -> None:
        name = self._path(path, k.get("dir_fd"))
        if not (name and self._is_foreign(name) and self._is_removed(name)):
            call(path, *a, **k)

    def link(self, call: Callable[..., Any], src: Any, dst: Any, *a: Any, **k: Any) -> None:
        name = self._path(dst, k.get("dir_fd", k.get("dst_dir_fd")))
        if not (name and self._is_foreign(name) and self._is_removed(name)):
            call(src, dst, *a, **k)

    def remove(self, call: Callable[..., Any], path: Any, **k: Any) -> None:
        if name := self._existing(path, k.get("dir_fd")):
            self._removed.add(name)
        else:
            call(path, **k)

    def rename(self, call: Callable[..., Any], src: Any, dst: Any, **k: Any) -> None:
        source, target = self._path(src, k.get("src_dir_fd")), self._path(dst, k.get("dst_dir_fd"))
        if name := self._existing(src, k.get("src_dir_fd")):
            self._removed.add(name)
        elif not (target and self._is_foreign(target) and os.path.lexists(src := source or src)):
            call(src, dst, **k)
        elif os.path.islink(src):
            os.unlink(src)
        elif os.path.isdir(src):
            shutil.rmtree(src)
        else:
            self._emptied.add(target)
            with recorder:
                shutil.copyfile(src, self._stand_in(target, copied=False))
                os.unlink(src)

    def close(self, goes_on: bool) -> None:
        self._is_over = True
        if goes_on:
            real = {stand_in: path for path, stand_in in self._stand_ins.items()}
            for fd, stand_in in open_writers.writable_files().items():
                if stand_in in real:
                    _lead_to(fd, real[stand_in])
        else:
            open_writers.take_back()
            spared.update(dict.fromkeys(self._removed))
            spared.update((p, Path(self._stand_ins[p]).read_bytes()) for p in self._emptied)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, file: Any, dir_fd: int | None = None) -> str | None:
        if not self._is_over and not isinstance(file, int):
            with suppress(TypeError, ValueError, FileNotFoundError):  # The real call will say so.
                path = self._scope.canonical(absolute(file, dir_fd))
                with recorder:
                    return None if self._scope.ignores(path) else path
        return None

    def _is_foreign(self, path: str) -> bool:
        """Tell whether a path was there before. If nothing is, the code is about to make it."""
        if look(path, follow=False) is None:
            self._own.add(path)
        return self._own.isdisjoint([path, *ancestors(path)])

    def _existing(self, file: Any, dir_fd: int | None) -> str | None:
        path = self._path(file, dir_fd)
        return path if path and look(path, follow=False) and self._is_foreign(path) else None

    def _is_removed(self, path: str) -> bool:
        return not self._removed.isdisjoint([path, *ancestors(path)])

    def _would_harm(self, path: str, flags: int) -> bool:
        if not (flags & (os.O_CREAT | os.O_TRUNC | os.O_APPEND) and self._is_foreign(path)):
            return False
        kind, size, *_ = look(path) or (None, 0)
        is_lock = flags & os.O_RDWR and not size  # A lock must be the one that others see.
        harms = flags & (os.O_TRUNC | os.O_APPEND) and not (is_lock or flags & os.O_EXCL)
        return kind == FILE and bool(harms or self._is_removed(path))

    def _stand_in(self, path: str, copied: bool) -> str:
        if path not in self._stand_ins:
            with recorder:
                self._folder = self._folder or os.path.realpath(tempfile.mkdtemp("", "stepwell-"))
                self._own.add(self._folder)
                stand_in = f"{self._folder}/{len(self._stand_ins)}"
                Path(stand_in).touch()
                if copied and path not in self._emptied:
                    shutil.copyfile(path, stand_in)
            self._stand_ins[path] = stand_in
        return self._stand_ins[path]


def _lead_to(fd: int, path: str) -> None:
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    fresh = os.open(path, flags | os.O_CREAT, 0o666)
    try:
        os.lseek(fresh, 0, os.SEEK_END if flags & os.O_APPEND else os.SEEK_SET)
        os.dup2(fresh, fd, inheritable=os.get_inheritable(fd))
    finally:
        os.close(fresh)
