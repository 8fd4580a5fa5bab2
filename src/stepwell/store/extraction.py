"""This module copies stored files out for the user, as `stepwell get` does.

The files land among the user's own, none of which is harmed if that fails.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from stepwell.filesystems.folder import PARTIAL_SUFFIX
from stepwell.filesystems.paths import inside
from stepwell.fingerprint.files import digest_bytes, digest_file
from stepwell.model.errors import StorageError, UsageError
from stepwell.model.values import FILE, Value
from stepwell.store.files import is_remote
from stepwell.store.store import Store


def content_of(file: Value) -> str | None:
    """Return the content's digest, or None for a remote file, of which only a version is known."""
    if file.object or file.codec != FILE:
        return file.object or digest_bytes(file.embedded)
    return None if is_remote(file) else file.own


def write_file(store: Store, file: Value, path: Path) -> None:
    """Make a checked copy at a path that isn't in use."""
    if file.codec != FILE and not file.object:
        path.write_bytes(file.embedded)
    elif file.object or is_remote(file):
        store.materialise(file, path)
    else:
        # The run only named a file of the user's. It will do if its content is still the same.
        if os.path.isfile(file.location):
            store.materialise(replace(file, version=""), path)
        if not path.exists() or digest_file(path) != file.own:
            raise StorageError(
                f"{file.location} has changed or gone since the run, and the store has no copy",
                "Run the pipeline again. A file is stored only if a step returns it.",
            )


def _needs_writing(store: Store, target: Path, digest: str | None, force: bool) -> bool:
    if not os.path.lexists(target):
        return True
    if target.exists() and not target.is_file():
        raise UsageError(f"{target} exists, and isn't a file", "Move it, or name another folder.")
    if target.exists() and store.digests.digest(target) == digest:
        return False
    if digest and not force:
        raise UsageError(f"{target} exists, with other content", "Add --force to replace it.")
    return True


def _keep_privacy(target: Path, partial: Path) -> None:
    """See that nobody can read the new file who couldn't read the one that it replaces."""
    if target.exists():
        partial.chmod(partial.stat().st_mode & (target.stat().st_mode | 0o711))


def save_files(store: Store, files: Mapping[str, Value], folder: Path, force: bool) -> None:
    """Save the files in the folder. With `force` they replace files that have other content.

    All are written beside their targets and checked, before the first takes its name.
    """
    partials: dict[Path, Path] = {}
    try:
        wanted = [
            p for p in files if _needs_writing(store, folder / p, content_of(files[p]), force)
        ]
        digests: dict[Path, str] = {}
        for path in wanted:
            target = inside(folder, path)
            partial = partials[target] = target.parent / f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}"
            write_file(store, files[path], partial)
            digests[target] = content_of(files[path]) or digest_file(partial)
        for target in [t for t in partials if _needs_writing(store, t, digests[t], force)]:
            _keep_privacy(target, partials[target])
            partials[target].replace(target)
    except OSError as error:
        raise StorageError(
            f"can't save the files in {folder}: {error}",
            "Check its permissions and free space, or name another folder.",
        ) from error
    finally:
        for partial in filter(os.path.lexists, partials.values()):
            partial.unlink()
