"""The files in step folders. A reused step's are hard links to those of the run that made them.

None is ever a link to the object itself, so no edit in a step folder can reach a result.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from stepwell.filesystems.folder import FolderVolume
from stepwell.fingerprint.files import FileDigests, digest_file

_READ_ONLY = 0o555
_REMEMBERED_BYTES = 1 << 20
_BACKDATED_SECONDS = 3  # more than a tick of any file system's clock


class SharedCopies:
    def __init__(self, volume: FolderVolume, prefix: str, digests: FileDigests) -> None:
        self._volume = volume
        self._prefix = prefix
        self._digests = digests

    def place(
        self, key: str, digest: str, fill: Callable[[str], None], *, private: bool, reused: bool
    ) -> None:
        """Link a reused file to the shared copy, if that is intact. Else `fill` makes a new one."""
        if not (reused and self._link(key, digest, private)):
            self._volume.place(key, fill, private=private)
            self._offer(key, digest, private)

    def absorb(self, key: str) -> None:
        """Let a finished file share its space with its equals."""
        with suppress(OSError):
            digest = digest_file(self._volume.url(key))
            if not self._link(key, digest, private=False):
                self._offer(key, digest, private=False)

    def _key(self, digest: str, private: bool) -> str:
        return f"{self._prefix}/{digest[:2]}/{digest}" + (f"-{os.getuid()}" if private else "")

    def _link(self, key: str, digest: str, private: bool) -> bool:
        shared = self._volume.url(self._key(digest, private))
        try:
            before = os.stat(shared)
            read = self._digests.digest if before.st_size > _REMEMBERED_BYTES else digest_file
            if read(shared) != digest or not self._volume.link(self._key(digest, private), key):
                return False
        except OSError:
            return False
        self._remember(shared, digest, before)
        return True

    def _offer(self, key: str, digest: str, private: bool) -> None:
        """Where there are no hard links, the file stays a plain copy."""
        path = self._volume.url(key)
        with suppress(OSError):
            if (before := os.stat(path)).st_size > _REMEMBERED_BYTES:
                # With an old time, even an edit in this very moment is sure to show.
                os.utime(path, (time.time() - _BACKDATED_SECONDS,) * 2)
                before = os.stat(path)
            if self._volume.link(key, self._key(digest, private)):
                # An edit in place would show in other runs' folders too. A group keeps its right
                # to write, since Linux lets nobody else link to a file without it.
                kept = _READ_ONLY if self._volume.group is None else _READ_ONLY | 0o020
                os.chmod(path, before.st_mode & kept)
                self._remember(self._volume.url(self._key(digest, private)), digest, before)

    def _remember(self, shared: str, digest: str, before: os.stat_result) -> None:
        """A new link changes the file's ctime, which would have the next run read it again."""
        if before.st_size > _REMEMBERED_BYTES:
            with suppress(OSError):
                now = os.stat(shared)
                if (now.st_ino, now.st_mtime_ns) == (before.st_ino, before.st_mtime_ns):
                    self._digests.remember(shared, digest, now)
