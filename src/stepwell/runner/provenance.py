"""This module records where a run's code came from, and with which libraries its steps ran."""

import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stepwell.fingerprint.values.names import look_up, main_name
from stepwell.model import serial
from stepwell.model.debug import debug
from stepwell.model.errors import StorageError
from stepwell.model.reads import ABSENT, Read
from stepwell.model.records import Provenance
from stepwell.model.secrecy import blank, known_secrets, secret_values
from stepwell.model.urls import without_credentials
from stepwell.runner.git import Repository, repository_of
from stepwell.runner.snapshot import SnapshotTaker
from stepwell.runner.state import RunGraph, RunSetup
from stepwell.store.snapshots import read_snapshot

_MOST_CHANGES = 20
_LARGEST_CLASSES = 64 << 20


def begin_provenance(setup: RunSetup) -> Provenance | None:
    """Note the state of the project, before any step can change it. An inner run has none."""
    traced, request = setup.traced, setup.traced.request
    if request.parent:
        return None
    root, secrets = traced.program.root, secret_values()
    repository = repository_of(root)
    top = repository.top if repository else root
    provenance = Provenance(
        command=blank(shlex.join(request.command), secrets),
        top=str(top),
        root=os.path.relpath(root, top),
        folder=os.path.relpath(request.folder or root, top),
        python=sys.version.split()[0],
        packages=traced.targets.resolve_packages(setup.store),
    )
    given = request.launch.params_file if request.launch else ""
    taker = SnapshotTaker(setup.store, traced.program, repository, given)
    if repository:
        provenance.commit, provenance.branch = repository.commit, repository.branch
        provenance.remote = blank(without_credentials(repository.remote), secrets)
        provenance.changes = [blank(path, secrets) for path in taker.changed[:_MOST_CHANGES]]
    try:
        provenance.snapshot = taker.take(request.began)
    except (OSError, StorageError) as error:  # A fault that lasts fails the run in its own place.
        debug("the run's code isn't stored: %s", error)
    return provenance


def complete_provenance(provenance: Provenance | None, setup: RunSetup, graph: RunGraph) -> None:
    """Add what is known only once the steps have ended."""
    if provenance is None:
        return
    reads: set[Read] = set()
    for results in graph.results.values():
        reads |= results.libraries
        if results.failures:  # These have no reads.
            reads.update(setup.current.libraries.reads(results.tasks[0].code.modules))
    provenance.libraries = {
        read.subject: read.state.partition(" ")[0]
        for read in sorted(reads)
        if read.state != ABSENT and " " not in read.subject
    }
    _add_late_modules(provenance, setup, graph)
    if not setup.traced.program.entry:
        given = (name for results in graph.results.values() for name in results.definitions)
        names = {
            name
            for module, name in (*given, *graph.traced.result.definitions)
            if module == main_name()
        }
        if data := _pickled_classes(names):
            provenance.classes = setup.store.objects.put(data)


def _add_late_modules(provenance: Provenance, setup: RunSetup, graph: RunGraph) -> None:
    """Store the modules that steps have imported by computed names, as from a registry."""
    names = {name for results in graph.results.values() for name in results.imported}
    if not (names and (snapshot := read_snapshot(setup.store, provenance))):
        return
    from stepwell.reports.stored_code import file_of

    program, top = setup.traced.program, Path(provenance.top)
    repository = Repository(top, "", "", "", [], [])
    taker = SnapshotTaker(setup.store, program, repository, "", map(file_of, names))
    with suppress(OSError, StorageError):
        provenance.snapshot = setup.store.objects.put(serial.dumps(taker.extended(snapshot)))


def _pickled_classes(names: Iterable[str]) -> bytes:
    """Copy the definitions of a script or a notebook, which no later import could stand in for."""
    from stepwell.reports.stored_code import pickle_definitions

    tops = sorted({name.partition(".")[0] for name in names})
    data = pickle_definitions([name for name in tops if look_up("__main__", name) is not None])
    is_secret = any(os.fsencode(secret) in data for secret in known_secrets())
    return b"" if is_secret or len(data) > _LARGEST_CLASSES else data
