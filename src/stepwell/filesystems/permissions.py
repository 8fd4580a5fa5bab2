"""Who may use what is written to a folder: its whole group, or the owner alone."""

import os
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path

_FOR_GROUP = stat.S_IRGRP | stat.S_IWGRP
_DEFAULT_ACL = "system.posix_acl_default"
_ACL_VERSION = 2
_ACL_TAGS = (0x01, 6), (0x04, 3), (0x20, 0)  # owner, group and others, with their place in a mode


def sharing_group(folder: Path) -> int | None:
    """Give the group that may write to the folder, or that will once the folder is made."""
    for each in (folder, *folder.parents):
        with suppress(OSError):
            status = each.stat()
            # A folder like /tmp is open to all, and is no team's.
            is_public = status.st_mode & stat.S_IWOTH and status.st_mode & stat.S_ISVTX
            is_handed_down = each == folder or status.st_mode & stat.S_ISGID
            is_shared = status.st_mode & stat.S_IWGRP and is_handed_down and not is_public
            return status.st_gid if is_shared else None
    return None


def share(path: str | Path, group: int | None) -> None:
    """Open a file or folder to the group, whatever the umask. Only its owner can."""
    if group is None:
        return
    with suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return
        if status.st_gid != group:
            os.chown(path, -1, group)
        wanted = _FOR_GROUP | (stat.S_IXGRP | stat.S_ISGID if stat.S_ISDIR(status.st_mode) else 0)
        if status.st_mode & wanted != wanted:
            os.chmod(path, stat.S_IMODE(status.st_mode) | wanted)


def make_folder(path: str | Path, group: int | None) -> None:
    """Make the folder and its missing parents, each open to the group."""
    try:
        os.mkdir(path)  # nearly always enough
    except FileNotFoundError:
        make_folder(os.path.dirname(path), group)
        with suppress(FileExistsError):
            os.mkdir(path)
    except OSError:
        if not os.path.isdir(path):
            raise
        return
    share(path, group)


def hand_down(folder: Path) -> None:
    """Let what any program makes under the folder have the folder's mode, in place of the umask.

    That is a default ACL, which not every file system has. An explicit 0600 still holds.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            if _DEFAULT_ACL in os.listxattr(folder):
                return
            mode = folder.stat().st_mode
            entries = [struct.pack("<HHi", tag, mode >> bit & 7, -1) for tag, bit in _ACL_TAGS]
            acl = struct.pack("<I", _ACL_VERSION) + b"".join(entries)
            os.setxattr(folder, _DEFAULT_ACL, acl)


def make_private(path: str | Path) -> None:
    """Make a file, or an empty one to fill, readable by its owner alone."""
    os.close(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))
    with suppress(PermissionError):  # some file systems have no modes
        os.chmod(path, 0o600)


def is_private(path: str | Path) -> bool:
    return not os.stat(path).st_mode & (stat.S_IRWXG | stat.S_IRWXO)
