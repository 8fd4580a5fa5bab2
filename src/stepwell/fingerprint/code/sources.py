"""Reads each project source once, so that the text that is digested is the text that runs."""

import marshal
import os
import sys
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from types import CodeType, FrameType

from blake3 import blake3

from stepwell.fingerprint.project import Project

_project: Project | None = None
# These hold each pinned file's text, its digest and the code that was imported from it, by path.
_texts: dict[str, bytes] = {}
_digests: dict[str, str] = {}
_compiled: dict[str, CodeType] = {}

_PYC_HEADER_BYTES = 16


def pin_sources(project: Project) -> None:
    """From now on, compile project modules from pinned text and never from a `.pyc`."""
    global _project
    _project = project
    _hook_loader()


def forget_sources() -> None:
    """Unpin, so that imports and reloads see edits again until the next `pin_sources`."""
    global _project
    _project = None
    _texts.clear()
    _digests.clear()
    _compiled.clear()


def loaded_sources() -> dict[str, str]:
    """Return the digest of every source that is pinned in this process, by path."""
    return _digests.copy()


def source_digest(path: str) -> str:
    """Digest the text that an import of this file gets, or raise OSError."""
    return _digests.get(path) or blake3(read_source(path)).hexdigest()


def imported_count() -> int:
    """Count the project files that have been imported since they were pinned."""
    return len(_compiled)


def read_source(path: str) -> bytes:
    """Return the text that an import of this file gets, or raise OSError."""
    path = os.path.abspath(path)
    if path in _texts:
        return _texts[path]
    with open(path, "rb") as file:
        text = file.read()
    if _project is not None:
        text = _texts.setdefault(path, text)
        _digests[path] = blake3(text).hexdigest()
    return text


def imported_code(path: str) -> CodeType | None:
    """Return the code that an import got from the pinned text, if there was such an import."""
    return _compiled.get(os.path.abspath(path))


@cache
def _hook_loader() -> None:
    # Hooking the loader covers every finder, editable installs and spec_from_file_location.
    usual = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        path = self.get_filename(fullname)
        if _project is None or not _project.is_project_file(path):
            return usual(self, fullname)
        code = _compiled[os.path.abspath(path)] = self.source_to_code(read_source(path), path)
        return code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def running_script(namespace: dict[str, object] | None) -> FrameType | None:
    """Return the frame of a module's top-level code, if that is still running."""
    found = None
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame is not None:
            if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
                found = frame
            frame = frame.f_back
    return found


def executed_code(namespace: dict[str, object]) -> CodeType | None:
    """Return the code that is running in this namespace, or else what its `.pyc` holds."""
    if frame := running_script(namespace):
        return frame.f_code
    try:
        with open(str(namespace["__cached__"]), "rb") as file:
            data = file.read()
        code = marshal.loads(data[_PYC_HEADER_BYTES:]) if data.startswith(MAGIC_NUMBER) else None
    except (KeyError, OSError, ValueError, EOFError):
        return None
    return code if isinstance(code, CodeType) else None
