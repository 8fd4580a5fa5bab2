"""Copying a remote file or prefix into a local folder."""

from pathlib import Path
from typing import TYPE_CHECKING

from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.patterns import Pattern
from stepwell.filesystems.remote import Remote, RemoteFile
from stepwell.model.errors import StorageError
from stepwell.model.urls import last_part, without_credentials

if TYPE_CHECKING:
    from collections.abc import Sequence


def inside(folder: Path, relative: str) -> Path:
    """Where a stored or remote name goes in a folder, whose subfolders are made."""
    if any(part in ("", ".", "..") for part in relative.removesuffix("/").split("/")):
        raise StorageError(
            f"the name {relative!r} can't be a path within a folder",
            "Rename it so that it has no `..`, `.` or doubled slash, or use sw.files.",
        )
    target = folder / relative
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def missing(url: str) -> StorageError:
    return StorageError(f"there is nothing at {without_credentials(url)}", "Check the URL.")


def files_under(remote: Remote, url: str) -> "Sequence[tuple[str, RemoteFile]]":
    """Each file under a prefix, with its path relative to that."""
    files = remote.list(Pattern(url, literal=True))
    depth = len([part for part in url.partition("://")[2].split("/") if part not in ("", ".")])
    return [(file.url.partition("://")[2].split("/", depth)[depth], file) for file in files]


def mirror(url: str, is_folder: bool, folder: Path) -> Path:
    remote = Remote()
    target = inside(folder, last_part(url))
    if is_folder:
        files = files_under(remote, url)
        concurrently(lambda each: remote.download(each[1], inside(target, each[0])), files)
    elif file := remote.stat(url):
        remote.download(file, target)
    if not target.exists():
        raise missing(url)
    return target
