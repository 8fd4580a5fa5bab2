"""From what a user wrote to the folder or bucket that it names."""

import os
from pathlib import Path

from stepwell.filesystems.volume import Volume
from stepwell.model.urls import scheme_of


def open_volume(where: str, base: Path) -> Volume:
    """The folder or bucket at `where`. Nothing is contacted until it is used."""
    if scheme_of(where) in ("", "file"):
        from stepwell.filesystems.folder import FolderVolume
        from stepwell.filesystems.permissions import sharing_group

        return FolderVolume(path := local_path(where, base), sharing_group(path))
    from stepwell.filesystems.bucket import BucketVolume

    return BucketVolume(where)


def local_path(where: str, base: Path) -> Path:
    """The absolute path for a path, which may start with `~`, or for a file:// URL."""
    if scheme_of(where) == "file":
        from urllib.parse import unquote

        path = where.partition("://")[2]
        if path.startswith("localhost/"):
            path = path.removeprefix("localhost")
        where = unquote(path, errors="surrogateescape")
    return base.absolute() / os.path.expanduser(where)
