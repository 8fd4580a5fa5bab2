"""Loads the libraries that steps import in their bodies, once for all the steps of a run.

A fork of a fork server imports them, and becomes a server itself. A step gets a server only if the
libraries there can't change what it computes, and else imports its own.
"""

import os
import re
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from stepwell.fingerprint.code.bytecode import Import
from stepwell.libraries import adapter_for
from stepwell.libraries.families import ENVIRONMENT_WORDS, IMPORT_FILE_WORDS
from stepwell.model.debug import debug
from stepwell.reuse.library_imports import LibraryImport
from stepwell.reuse.path_states import PathStates

# Code with these words may prepare a library's import, as by setting a variable first.
_SETTERS = r"\b(environb?|putenv|chdir|meta_path|path_hooks|sys\.(path|modules))\b"
_PREPARES = "|".join([_SETTERS, *ENVIRONMENT_WORDS, *IMPORT_FILE_WORDS])


class Preloaded(Struct):
    """This describes what a server has imported beyond the project."""

    imports: frozenset[Import] = frozenset()
    seconds: float = 0  # Their import has taken this long.
    paths: list[PathStates] = []  # The imports have read these.
    # These two are of the latest imports alone.
    reads: dict[str, LibraryImport] = field(default_factory=dict)
    output: bytes = b""

    @property
    def packages(self) -> set[str]:
        return _packages(self.imports)


class LibraryNeeds(NamedTuple):
    """This says which libraries a batch would import, and which it can bear to find imported."""

    imports: tuple[Import, ...] = ()  # They are in the step's own order.
    # The step may import these later, and they may change the libraries that are loaded after them.
    unknown: frozenset[str] = frozenset()
    is_exact: bool = True  # It must find no library that it wouldn't have imported first itself.

    def admits(self, loaded: Preloaded) -> bool:
        """Tell whether a task that starts with these libraries does what it would without them."""
        packages, own = loaded.packages, [_package(each) for each in self.imports]
        if any(not _is_known(name) and name not in own for name in packages):
            return False
        if pending := self.unknown - packages:
            own = own[: next((n for n, name in enumerate(own) if name in pending), len(own))]
        if (self.is_exact or pending) and not packages <= set(own):
            return False
        return not any(each.first_change() for each in loaded.paths)


def needs_of(
    of_arguments: Iterable[str],
    first: Sequence[tuple[Import, bool]],
    earlier: Sequence[Import],
    libraries: Iterable[str],
    source: str,
) -> LibraryNeeds:
    """Work out a batch's needs from its arguments, its first imports and its earlier tasks'.

    The step's code has this `source`, and uses these `libraries`.
    """
    given = [Import(0, name) for name in sorted(of_arguments) if name not in sys.modules]
    later = {*libraries, *_packages(given)} - sys.modules.keys()
    unknown = frozenset(name for name in later if not _is_known(name))
    is_exact = re.search(_PREPARES, source) is not None
    is_free = not (is_exact or unknown)
    imports = [*given, *(each for each, is_leading in first if is_leading or is_free)]
    if not is_exact and unknown <= _packages(imports):
        imports += earlier
    return LibraryNeeds(tuple(dict.fromkeys(imports)), unknown, is_exact)


def _package(statement: Import) -> str:
    return statement.module.partition(".")[0]


def _packages(imports: Iterable[Import]) -> set[str]:
    return set(map(_package, imports))


def _is_known(package: str) -> bool:
    """Tell whether a library is known to change no other library's results by being imported."""
    return adapter_for(package).only_stamps


def preload(root: Path, imports: Sequence[Import]) -> Preloaded | None:
    """Import libraries into this process. Return None if it is then unfit to be a server."""
    from stepwell.execute.forking import can_fork
    from stepwell.execute.process.streams import flush_all
    from stepwell.fingerprint.code.sources import imported_count
    from stepwell.fingerprint.generators import global_generators
    from stepwell.observe.hooks.paths import FILE
    from stepwell.observe.linux.kernel import memory_file
    from stepwell.observe.watch import set_by_libraries
    from stepwell.reuse.imports import library_reads
    from stepwell.reuse.kinds import FolderListing, PathType
    from stepwell.reuse.load_watch import LoadWatch

    def state() -> object:
        seeded = {name for name, each in global_generators().items() if each.is_seeded()}
        return imported_count(), os.getcwd(), seeded, [*map(signal.getsignal, _SIGNALS)]

    variables = dict(os.environ)
    began, before, watch = time.monotonic(), state(), LoadWatch(root)
    unknown = {name for name in _packages(imports) if not _is_known(name)}
    if unknown:
        watch.start()
    usual, output = (os.dup(1), os.dup(2)), memory_file()
    try:
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        with library_reads(root) as reads, watch.tracing():
            for each in () if watch.is_uncheckable else imports:
                __import__(each.module, fromlist=[each.name] if each.name else ())
    except BaseException as error:  # The step's own import will fail in the same way.
        watch.refuse(repr(error))
    finally:
        flush_all()
        for descriptor, copy in enumerate(usual, 1):
            os.dup2(copy, descriptor)
            os.close(copy)
        watch.stop()
    if watch.is_uncheckable or state() != before or not can_fork():
        debug("steps import %s themselves, as %s", imports, watch.obstacle or "a fork won't do")
        return None
    for name in (each for each, text in os.environ.items() if variables.get(each) != text):
        set_by_libraries.setdefault(name, variables.get(name))
    paths = watch.paths
    for name in unknown:
        found = reads.setdefault(name, LibraryImport())
        found.files |= {path: e for path, e in paths.stamps.items() if e and e[0] == FILE}
        found.noted |= {(PathType.name, path) for path in (*paths.types, *paths.links)}
        found.noted |= {(FolderListing.name, path) for path in paths.listings}
    paths.stamps |= {path: e for each in reads.values() for path, e in each.files.items()}
    with open(output, "rb") as file:
        file.seek(0)
        printed = file.read()
    return Preloaded(frozenset(imports), time.monotonic() - began, [paths], reads, printed)


_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM)
