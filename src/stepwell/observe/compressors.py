"""Compressed files that several processes add to.

gzip, bzip2 and xz all read a file of several whole members as one stream. So each process
compresses for itself, and adds a member in one write.
"""

import sys
from collections.abc import Iterable
from typing import Any

_KINDS = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile"}


def among(objects: Iterable[Any]) -> list[Any]:
    """The compressors that are open for writing."""
    kinds = {getattr(sys.modules.get(module), name, None) for module, name in _KINDS.items()}
    found = [each for each in objects if type(each) in kinds]
    return [each for each in found if not each.closed and each.writable()]


def end_member(file: Any) -> None:
    """Write what it has been given as a whole member, and leave it ready for the next."""
    if file.closed:
        return
    if type(file).__name__ == "GzipFile":
        _end_gzip_member(file)
    elif file._pos:
        member = _held(file._fp, file._closefp)
        member.write(file._compressor.flush())
        member.hand_on()
        file._fp, file._closefp = member, True
        file._compressor, file._pos = type(file._compressor)(), 0
    elif not isinstance(file._fp, _Member):
        file._fp, file._closefp = _Member(file._fp, file._closefp), True


def _end_gzip_member(file: Any) -> None:
    member, is_used = _held(file.fileobj, file.myfileobj is not None), file.tell() > 0
    if is_used or member is not file.fileobj:  # at first, the header is in the file already
        name, file.fileobj, file.myfileobj = file.name, member, None
        file.close()
        member.hand_on()
        file.__init__(name, "wb", fileobj=member)
        file.myfileobj = member


def _held(target: Any, closes: bool) -> "_Member":
    return target if isinstance(target, _Member) else _Member(target, closes)


class _Member:
    """Holds a member back until it is whole. It has no finalizer, which might run too early."""

    def __init__(self, target: Any, closes: bool) -> None:
        self._target, self._closes = target, closes
        self._held = bytearray()

    def write(self, data: bytes) -> int:
        self._held += data
        return len(data)

    def flush(self) -> None:
        """Part of a member would be in the way of other processes' members."""

    def fileno(self) -> Any:
        return self._target.fileno()

    def hand_on(self) -> None:
        self._target.write(self._held)
        self._target.flush()
        self._held = bytearray()

    def close(self) -> None:
        if not self._target.closed:
            self.hand_on()
            if self._closes:
                self._target.close()
