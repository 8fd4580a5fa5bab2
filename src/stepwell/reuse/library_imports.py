"""This module knows what importing each library has read: its settings, in variables and files.

A library is imported once, and mostly before any step runs. So what it read then counts for every
step that uses it. Stepwell watches the imports that it makes itself. A script or a notebook has
made its own already, so each of those is watched again in a child, once for each version.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stepwell.fingerprint.files import digest_of
from stepwell.libraries import adapter_for
from stepwell.model import serial
from stepwell.model.debug import debug
from stepwell.model.reads import UNWATCHED_IMPORT, Read, Uncheckable
from stepwell.observe.hooks.paths import VARIABLE, look

_PROBE = (
    "import json, sys; root, sys.path[:], modules = json.load(sys.stdin); "
    "from stepwell.reuse.imports import probe; probe(root, modules)"
)
_PROBE_SECONDS = 300


class LibraryImport(Struct):
    """This is what one library has read while it was imported."""

    variables: set[str] = set()
    # It tried to read these files, and each has its state then. None says that it was absent.
    files: dict[str, tuple[str, int, int, int, int] | None] = {}
    uncheckable: set[Uncheckable] = set()
    modules: set[str] = set()  # It imported these libraries, or tried to.
    noted: set[tuple[str, str]] = set()  # Each is the kind and the subject of some other read.

    def add(self, other: "LibraryImport") -> None:
        self.variables |= other.variables
        self.files |= other.files
        self.uncheckable |= other.uncheckable
        self.modules |= other.modules
        self.noted |= other.noted

    def changed_files(self) -> list[str]:
        """List the files that the loaded library no longer speaks for."""
        return [
            path
            for path, state in self.files.items()
            if (look(path) or ())[:3] != (state or ())[:3]
        ]


class _Probed(Struct):
    """This is a child's answer. It serves while all that the library read is the same."""

    found: LibraryImport
    variables: str


# This has the libraries whose import this process has watched, by their top-level names.
watched: dict[str, LibraryImport] = {}


# The fork servers have imported more of these libraries. Each entry is of one server.
preloaded: list[dict[str, LibraryImport]] = []


def note_preloaded(reads: dict[str, LibraryImport]) -> None:
    preloaded.append(reads)


class LibraryImports:
    """This tells what the imports of a step's libraries have read. Threads may share it."""

    def __init__(self, root: Path, folder: Path, describe: Callable[[Iterable[str]], str]) -> None:
        """`folder` keeps the children's answers, and `describe` digests some variables' values."""
        self._root, self._folder, self._describe = root, folder, describe
        self._probed: dict[str, LibraryImport] = {}

    def of(
        self,
        named: Iterable[str],
        versions: Callable[[str], list[Read]],
        is_used: Callable[[str], bool],
    ) -> LibraryImport:
        """Join the reads of the libraries that a step has `named`, and of those that they need."""
        joined = LibraryImport()
        for package, found in [pair for each in (watched, *preloaded) for pair in each.items()]:
            if found != LibraryImport() and is_used(package):
                joined.add(found)
        for package in filter(_needs_probe, named):
            if package not in self._probed:
                self._probed[package] = self._probe(package, versions(package))
            joined.add(self._probed[package])
        return joined

    def _probe(self, package: str, versions: list[Read]) -> LibraryImport:
        modules = sorted(name for name in list(sys.modules) if name.partition(".")[0] == package)
        path = self._folder / digest_of(str(self._root), modules, list(map(repr, versions)))
        with suppress(OSError):
            kept = serial.loads_or_none(path.read_bytes(), _Probed)
            holds = kept and kept.variables == self._describe(kept.found.variables)
            if kept and holds and not kept.found.changed_files():
                return kept.found
        debug("importing %s in a child, to see what that reads", package)
        if (found := self._in_child(modules)) is None:
            return LibraryImport(uncheckable={UNWATCHED_IMPORT.of(package)})
        with suppress(OSError):  # Then the next run asks again.
            self._folder.mkdir(exist_ok=True)
            path.write_bytes(serial.dumps(_Probed(found, self._describe(found.variables))))
        return found

    def _in_child(self, modules: list[str]) -> LibraryImport | None:
        import subprocess

        request = json.dumps([str(self._root), list(map(os.path.abspath, sys.path)), modules])
        with suppress(OSError, subprocess.SubprocessError):
            answer = subprocess.run(
                [sys.executable, "-P", "-c", _PROBE],
                input=request.encode(),
                env={name: value for name, value in os.environ.items() if name != VARIABLE},
                capture_output=True,
                timeout=_PROBE_SECONDS,
                check=True,
            )
            return serial.loads_or_none(answer.stdout, LibraryImport)
        return None


def _needs_probe(package: str) -> bool:
    """Tell whether a library was imported unwatched, and isn't known to read only its variables."""
    adapter = adapter_for(package)
    is_plain = adapter.keeps_no_state and not adapter.config_folders
    spec = getattr(sys.modules.get(package), "__spec__", None)
    return bool(spec and spec.has_location) and not (
        package in watched or is_plain or adapter.is_quiet
    )
