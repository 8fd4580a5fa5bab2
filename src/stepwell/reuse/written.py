"""Files that a step wrote outside `output_dir`: checked on a hit, and put back if missing."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from stepwell.model.errors import StorageError
from stepwell.model.records import StoredFile
from stepwell.store.store import Store

Condition = Literal["intact", "restorable", "missing", "changed"]


def is_in_project(path: str) -> bool:
    return not os.path.isabs(path) and ".." not in path.split("/")


def condition(file: StoredFile, root: Path, store: Store) -> Condition:
    path = root / file.path
    if not os.path.lexists(path):
        blocked = any(os.path.lexists(each) and not each.is_dir() for each in path.parents)
        return "restorable" if is_in_project(file.path) and not blocked else "missing"
    try:
        if file.link:
            same = os.readlink(path) == file.link
        else:
            same = path.is_dir() if file.folder else store.digests.digest(path) == file.digest
    except OSError:
        same = False
    return "intact" if same else "changed"


def restore(files: Iterable[StoredFile], root: Path, store: Store) -> None:
    for file in files:
        path = root / file.path
        try:
            (path if file.folder else path.parent).mkdir(parents=True, exist_ok=True)
            if os.path.lexists(path):
                continue
            if file.link:
                path.symlink_to(file.link)
            else:
                partial = path.with_name(f".{os.urandom(6).hex()}.partial")
                store.objects.copy_to(file.digest, partial)
                if file.executable:
                    partial.chmod(partial.stat().st_mode | 0o111)
                partial.rename(path)
        except OSError as error:
            raise StorageError(
                f"can't put back {path}, which the reused step wrote: {error.strerror}",
                "Check the folder's permissions and free space.",
            ) from error
