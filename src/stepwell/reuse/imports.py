"""This module records what each top-level statement of the project reads at import."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from stepwell.fingerprint.project import Project
from stepwell.model.reads import UNSEEN_PROCESS
from stepwell.observe import open_writers
from stepwell.observe.hooks import environment, modules
from stepwell.observe.hooks.install import install, install_untraced
from stepwell.observe.hooks.journal import Event, Op
from stepwell.observe.hooks.paths import LINK
from stepwell.observe.hooks.recorder import recorder
from stepwell.observe.observation import EventFilter
from stepwell.observe.scope import PathScope
from stepwell.reuse.kinds import (
    FileContent,
    FileSize,
    FolderListing,
    GlobListing,
    LinkTarget,
    PathType,
    Variable,
)

# By module, this has the line of the statement, the kind and the subject of each read.
ImportReads = dict[str, list[tuple[int, str, str]]]


@contextmanager
def record_import_reads(root: Path, *, in_functions: bool = False) -> Iterator[ImportReads]:
    """Watch the imports of a block. The reads that it yields are filled in when the block ends.

    With `in_functions`, a read belongs to the innermost line of the project, even inside a
    function.
    """
    reads: ImportReads = {}
    statements: dict[tuple[str, int], list[Event]] = {}

    def sink(op: str, subject: str, detail: Any) -> None:
        frame = _statement(sys._getframe(1), in_functions)
        if frame is not None:
            place = (str(frame.f_globals.get("__name__")), frame.f_lineno)
            statements.setdefault(place, []).append((op, subject, detail))

    scope = PathScope(root, ())
    recorder.traced = False
    recorder.is_project = Project(root).is_project_file
    patches = install()
    install_untraced(patches)
    open_writers.note_flushes(patches)
    recorder.libraries_count, recorder.sink = True, sink
    try:
        yield reads
    finally:
        recorder.libraries_count, recorder.sink = False, None
        patches.undo()
        environment.start_afresh()
        modules.start_afresh()
    for (module, line), events in statements.items():
        open_writers.begun.update(path for op, path, _ in events if op in (Op.CREATE, Op.REMOVE))
        open_writers.created.update(p for op, p, state in events if op == Op.APPEND and not state)
        for kind, subject in sorted(_reads_in(events, scope)):
            reads.setdefault(module, []).append((line, kind, subject))


def _statement(frame: FrameType | None, in_functions: bool) -> FrameType | None:
    """Return the frame of the project's statement, or None while a library is being imported."""
    while frame is not None:
        code = frame.f_code
        if code.co_filename.startswith("<frozen importlib") and code.co_name == "_find_and_load":
            return None
        is_module = (in_functions or code.co_name == "<module>") and code.co_filename != "<string>"
        if is_module and recorder.is_project(code.co_filename):
            return frame
        frame = frame.f_back
    return None


def _reads_in(events: list[Event], scope: PathScope) -> set[tuple[str, str]]:
    """Return the kind and the subject of each read among one statement's events."""
    kept = EventFilter(scope, ())
    kept.take(events)
    found = {(Variable.name, name) for name in kept.env}
    found |= {(kind, subject) for kind, subject, _ in kept.reads}
    found |= {(r.kind, r.subject) for r in kept.uncheckable if r.kind != UNSEEN_PROCESS.name}
    writes = (Op.CREATE, Op.APPEND, Op.MKDIR, Op.TEMPORARY)
    written = {path for op, path, _ in kept.events if op in writes}
    probed: set[str] = set()
    patterns: dict[str, list[str]] = {}
    for op, path, detail in kept.events:
        subject = scope.subject(path)
        if path in written:
            continue
        if op == Op.MATCH:
            patterns[path] = detail
        elif op == Op.LIST and patterns.get(path):
            found |= {
                (GlobListing.name, scope.subject(f"{path}/{each}")) for each in patterns.pop(path)
            }
        elif op == Op.LIST:
            found.add((FolderListing.name, subject))
        elif op in (Op.READ, Op.UPDATE):
            found.add((FileContent.name, subject))
        elif op == Op.LSTAT and detail and detail[0] == LINK:
            found.add((LinkTarget.name, subject))
        elif op == Op.PROBE:
            probed.add(path)
        elif op == Op.STAT and path not in probed:
            found.add((FileSize.name, subject))
        elif op in (Op.STAT, Op.LOOK):
            found.add((PathType.name, subject))
    return found
