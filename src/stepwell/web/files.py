"""A step's files: what it wrote to its folder, and its value as `stepwell get` would save it."""

import re

from stepwell.model.errors import DamagedError, UsageError
from stepwell.model.records import StepRecord
from stepwell.model.urls import without_credentials
from stepwell.model.values import FILE, MANIFEST, Value
from stepwell.store.folders import LOG, is_inside
from stepwell.store.store import Store
from stepwell.store.values import as_files
from stepwell.web.contents import Content, in_memory, stored

PAGE_SIZE = 100
_LARGEST_MANIFEST = 8 << 20


def _own_files(store: Store, step: StepRecord) -> dict[str, Value]:
    files = {
        file.path: Value(FILE, object=file.digest, size=file.size, location=file.link)
        for file in step.files
        if not file.folder
    }
    value = step.value
    if value and not (value.codec == MANIFEST and value.size > _LARGEST_MANIFEST):
        for path, part in as_files(store.values.expanded(value)):
            files.setdefault(path, part)
    return files


def _is_outside(file: Value) -> bool:
    return file.codec == FILE and not file.object


def _listed(path: str, file: Value) -> dict[str, object]:
    if _is_outside(file):
        return {"path": path, "outside": without_credentials(file.location)}
    return {"path": path, "size": file.size or len(file.text.encode() or file.blob) or None}


def list_files(store: Store, step: StepRecord, page: int) -> dict[str, object]:
    own = list(_own_files(store, step).items())
    has_items = step.items is not None and is_inside(store.volume, f"{step.folder}/items")
    items = store.folders.items(step) if has_items else []
    part = slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE)
    files = store.folders.item_files(step.folder, items[part])
    # An item that returns its folder has the same files in the map's value.
    written = {file.object for file in files.values()}
    files |= {path: file for path, file in own[part] if file.object not in written}
    return {
        "files": [_listed(path, file) for path, file in files.items()],
        "pages": -(-max(len(own), len(items)) // PAGE_SIZE),
    }


def find_file(store: Store, step: StepRecord, path: str) -> Content:
    """Among the step's files, or its log."""
    item = re.match(r"items/(\d{1,9})/", path) if step.items is not None else None
    files = (
        store.folders.item_files(step.folder, [int(item[1])]) if item else _own_files(store, step)
    )
    file = files.get(path)
    if file is None:
        if not path and (log := stored(store, f"{step.id}.log", f"{step.folder}/{LOG}")):
            return log
        raise UsageError(f"{step.id} has no file '{path}'")
    if _is_outside(file):
        raise UsageError(f"{path} lies outside the store", "Only what is in the store is served.")
    name = path.rpartition("/")[2]
    if not file.object:
        return in_memory(name, file.text.encode() or file.blob)
    if content := stored(store, name, store.objects.key(file.object), file.object):
        # A preview reads only a part, and so couldn't tell.
        if fault := store.objects.faults({file.object: content.size}).get(file.object):
            raise DamagedError(f"{path} is {fault} in the store", "Run the pipeline again.")
        return content
    raise DamagedError(f"{path} is missing from the store", "`stepwell verify` lists all damage.")
