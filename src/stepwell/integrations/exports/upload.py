"""An export puts the project, and the local data that the pipeline names, into the store."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from stepwell.filesystems.paths import local_path
from stepwell.filesystems.patterns import Pattern, list_local
from stepwell.integrations.exports.parameters import TEXT
from stepwell.integrations.exports.runtime.bootstrap import code_objects
from stepwell.jobs.shipment import Shipment
from stepwell.model import serial
from stepwell.model.errors import StorageError, UsageError
from stepwell.model.graph import Node
from stepwell.model.urls import scheme_of
from stepwell.model.values import JSON, SOURCE_DIR, SOURCE_FILE
from stepwell.reports.text import short_path
from stepwell.runner.traced import TracedPipeline, needed_modules
from stepwell.store.files import require
from stepwell.store.store import Store
from stepwell.store.upkeep.exports import ExportRecord, keep_export

_TRIES = 3


def upload(traced: TracedPipeline, out: Path, notify: Callable[[str], None]) -> str:
    """Upload the project, and give the digest of the list of its files."""
    root, program = traced.program.root, traced.program
    modules = needed_modules(traced.project, [each.__wrapped__ for each in program.definitions])
    with closing(Store(traced.settings.store, root, create=True)) as store:
        shipment = Shipment(root, [*store.own, out])
        shipment.check(
            [*modules, *(program.entry[1:] if program.entry else ())], only_the_root=True
        )
        data = _local_data(traced, store)
        shipment.add(file for files in data.values() for file in files or ())
        listing = _send(shipment, store, traced.name, out)
    if inside := [short_path(where) for where, files in data.items() if files]:
        notify(
            f"Uploaded with the code, and so the same in every run: {', '.join(inside)}. "
            "Data that changes between runs belongs in a bucket."
        )
    if outside := [where for where, files in data.items() if files is None]:
        notify(f"Outside the project, so the tasks must have them mounted: {', '.join(outside)}.")
    return listing


def _send(shipment: Shipment, store: Store, pipeline: str, out: Path) -> str:
    """Upload until all is there, as a `gc` may take files for leftovers before the record is."""
    for _ in range(_TRIES):
        objects = code_objects(store)
        files = shipment.upload(store, objects)
        listing = objects.put(text := serial.dumps(files))
        sizes = {file.digest: file.size for file in files if file.digest} | {listing: len(text)}
        now = datetime.now(UTC).isoformat(timespec="seconds")
        keep_export(store.volume, listing, ExportRecord(pipeline, out.name, now, sorted(sizes)))
        if not objects.faults(sizes):
            return listing
    raise StorageError(
        f"the uploaded code doesn't stay in {objects.base_url}",
        "Export again once `stepwell gc` has ended.",
    )


def _local_data(traced: TracedPipeline, store: Store) -> dict[str, list[Path] | None]:
    root = traced.program.root
    found: dict[str, list[Path] | None] = {}
    for node in traced.graph.nodes:
        for where, codec in _sources(node):
            if scheme_of(where) not in ("", "file") or TEXT in where:
                continue
            path = Path(os.path.normpath(local_path(where, root)))
            try:
                found[where] = _files(path, codec, store) if path.is_relative_to(root) else None
            except UsageError as error:
                if not node.needs():  # Otherwise an earlier step may yet make it.
                    raise UsageError(error.message, error.hint, node.where) from None
    return found


def _sources(node: Node) -> Iterator[tuple[str, str]]:
    if node.kind == "files" and (where := node.arguments["where"]).codec == JSON and where.text:
        yield str(serial.loads(where.text.encode(), object)), JSON
    for part in (part for value in node.arguments.values() for part in value.walk()):
        if part.codec in (SOURCE_FILE, SOURCE_DIR):
            yield part.location, part.codec


def _files(path: Path, codec: str, store: Store) -> list[Path]:
    if codec != JSON:
        require(path, is_folder=codec == SOURCE_DIR)
    if codec == SOURCE_FILE:
        return [path]
    return list_local(Pattern(str(path), literal=codec != JSON), path, store.own)
