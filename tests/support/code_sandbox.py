"""Imports a small project in this process, fingerprints it, runs it, and forgets it again."""

import hashlib
import importlib
import os
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from stepwell.fingerprint.code.reader import CodeFingerprint, CodeReader
from stepwell.fingerprint.code.sources import forget_sources, pin_sources
from stepwell.fingerprint.project import Project
from stepwell.fingerprint.state.imports import log


class Sandbox(Project):
    """This project leaves out the test suite, which is loaded in the same process."""

    def is_project_file(self, path: str) -> bool:
        return path.startswith((str(self.root), "<")) and super().is_project_file(path)


def write(root: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text), encoding="utf-8", newline="")


@contextmanager
def sandbox(root: Path, files: Mapping[str, str], *, pinned: bool = True) -> Iterator[Sandbox]:
    write(root, files)
    path, folder = sys.path[:], os.getcwd()
    sys.path.insert(0, str(root))
    project = Sandbox(root)
    os.chdir(root)
    importlib.invalidate_caches()
    if pinned:
        pin_sources(project)
    # The log would compare every test module at each of the sandbox's imports.
    was_on, log.is_on = log.is_on, False
    try:
        yield project
    finally:
        log.is_on = was_on
        forget_sources()
        os.chdir(folder)
        for name, module in list(sys.modules.items()):
            is_module = issubclass(type(module), type(sys))  # cffi puts its libraries there too
            members = object.__getattribute__(module, "__dict__") if is_module else {}
            place = members.get("__file__") or getattr(members.get("__path__"), "_path", "")
            if str(root) in str(place):
                del sys.modules[name]
        sys.path[:] = path


def reader_for(project: Project, import_reads=None, conceal=lambda text: text[::-1]) -> CodeReader:
    def state(kind: str, subject: str) -> str:
        if kind == "env":
            return os.environ.get(subject, "absent")
        return hashlib.sha256((project.root / subject).read_bytes()).hexdigest()

    return CodeReader(project, conceal=conceal, import_reads=import_reads or {}, state=state)


def observe(root: Path, files: Mapping[str, str]) -> tuple[CodeFingerprint, object]:
    """Return the fingerprint and the result of `main.run`."""
    with sandbox(root, files) as project:
        step = importlib.import_module("main").run
        before = set(sys.modules)
        found = reader_for(project).fingerprint(step)
        assert not [
            name for name in set(sys.modules) - before if str(root) in str(sys.modules[name])
        ], "fingerprinting imported project code"
        return found, step()


def changed(before: CodeFingerprint, after: CodeFingerprint) -> set[str]:
    return {name for name, _ in before.parts.items() ^ after.parts.items()}
