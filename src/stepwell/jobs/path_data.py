"""The project's data that plain paths in a job's arguments lead into, even if it is ignored."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from stepwell.jobs.ignoring import holds_credentials
from stepwell.model.records import StoredFile
from stepwell.model.secrecy import holds_secrets
from stepwell.model.values import FILE, IN_PROJECT, Value
from stepwell.store.store import Store


def with_path_data(
    shipped: list[StoredFile],
    arguments: Iterable[Value],
    root: Path,
    store: Store,
    upload: Callable[[Iterable[Value]], None],
) -> list[StoredFile]:
    """The files of a job's copy of the project, with that data but for its credentials."""
    parts = (part for value in arguments for part in value.walk())
    places = {part.place for part in parts if part.codec == IN_PROJECT}
    paths = [root / place for place in places if not os.path.isabs(place)]
    local = store.local_files
    data = [local.folder(p) if p.is_dir() else local.file(p) for p in paths if p.exists()]
    files = {
        os.path.relpath(f.location, root): f for d in data for f in d.walk() if f.codec == FILE
    }
    known = {file.path for file in shipped if not file.folder}
    # What lies behind a link that is shipped has gone with the link's target.
    added = {
        path: file
        for path, file in files.items()
        if path not in known and known.isdisjoint(map(str, Path(path).parents))
        if not (holds_secrets(file.location) or holds_credentials(Path(file.location), root))
    }
    upload(added.values())
    return [*shipped, *(StoredFile(p, f.own, f.size, f.executable) for p, f in added.items())]
