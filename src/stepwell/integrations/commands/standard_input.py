"""A command's standard input counts by its content, as far as the command has taken it.

Nothing is taken from the caller until the command reads, since the input may be meant for a loop
around it, or never end. What has been taken lies in a spool, which driver and task share.
"""

import ctypes
import fcntl
import os
import select
import socket
import stat
import sys
import termios
from contextlib import suppress

from blake3 import blake3

from stepwell.execute.messages import write_all
from stepwell.model.reads import UNKNOWN
from stepwell.model.secrecy import note_text

_BLOCK = 1 << 16
_SAMPLE = 4096  # Any pipe has room for this much.
_GLANCE_SECONDS = 0.05
_END_OF_INPUT = b"\x04"
_PREFIX = "+"  # A subject is a number of bytes. With this after it, the input may go on.


class StandardInput:
    """This reads from `source` only on demand, and keeps what it has read in the file `spool`."""

    def __init__(self, source: int, spool: int) -> None:
        self._source, self._spool = source, spool
        self.is_terminal = os.isatty(source)  # Nothing could tell later what was typed.

    def open_channel(self) -> tuple[int, int]:
        """Return the command's end of its input, and the end for `relay`."""
        if not self.is_terminal:
            return os.pipe()
        writer, reader = os.openpty()
        os.write(writer, _END_OF_INPUT * 255)  # Each ends one attempt to read.
        return reader, writer

    def state(self, subject: str) -> str:
        """Digest as much of the input as a subject covers. One byte more shows that it goes on."""
        if self.is_terminal:
            return "terminal"
        size = int(subject.removesuffix(_PREFIX))
        if not size:  # The command may not read at all, and then must not wait for a writer.
            return {None: "idle", b"": "empty"}.get(self._peek(_GLANCE_SECONDS), UNKNOWN)
        size += not subject.endswith(_PREFIX)
        while self._spooled() < size and self._take():
            pass
        digest = blake3()
        for start in range(0, size, _BLOCK):
            digest.update(os.pread(self._spool, min(_BLOCK, size - start), start))
        return digest.hexdigest()

    def relay(self, pipe: int, stop: int) -> str:
        """Feed a command until `stop` is readable. Return the subject of its read, if it has read.

        The caller holds the pipe's other end too, so no write fails. This end is closed here.
        """
        with open(pipe, "wb", buffering=0):
            if self.is_terminal:
                _is_ready(stop, None)
            if self.is_terminal or not (sample := self._peek(None, stop)):
                return "0"  # It may have asked whether anything is there.
            note_text(".env", os.fsdecode(sample))
            given, pause = os.write(pipe, sample), 0.001
            while _unread(pipe) == given:
                if _is_ready(stop, pause) and _unread(pipe) == given:
                    return ""
                pause = min(2 * pause, _GLANCE_SECONDS)
            while self._spooled() < given and self._take():
                pass
            os.set_blocking(pipe, False)
            while True:
                block = os.pread(self._spool, _BLOCK, given)
                wanted = ([stop], [pipe]) if block else ([stop, self._source], [])
                if stop in select.select(*wanted, [])[0]:
                    return f"{given}{_PREFIX}"
                if block:
                    given += os.write(pipe, block)
                elif not self._take():
                    return str(given)

    def _spooled(self) -> int:
        return os.fstat(self._spool).st_size

    def _take(self) -> bool:
        _is_ready(self._source, None)  # Whoever made it may have set it not to block.
        write_all(self._spool, block := os.read(self._source, _BLOCK))
        return bool(block)

    def _peek(self, seconds: float | None, *stops: int) -> bytes | None:
        """Return the start of the input and leave it there, or None if it doesn't come in time."""
        if not self._spooled():
            ready = select.select([self._source, *stops], [], [], seconds)[0]
            if self._source not in ready:
                return None
            with suppress(OSError, AttributeError):  # Only Linux can look into a pipe.
                return _looked_at(self._source)
            self._take()
        return os.pread(self._spool, _SAMPLE, 0)


def _looked_at(source: int) -> bytes:
    mode = os.fstat(source).st_mode
    if stat.S_ISREG(mode):
        return os.pread(source, _SAMPLE, os.lseek(source, 0, os.SEEK_CUR))
    if stat.S_ISSOCK(mode):
        with socket.socket(fileno=os.dup(source)) as connection:
            return connection.recv(_SAMPLE, socket.MSG_PEEK)
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0), open(writer, "wb", buffering=0):
        if (size := ctypes.CDLL(None).tee(source, writer, ctypes.c_size_t(_SAMPLE), 0)) < 0:
            raise OSError("it is no pipe")
        return os.read(reader, size) if size else b""


def _is_ready(descriptor: int, seconds: float | None) -> bool:
    return bool(select.select([descriptor], [], [], seconds)[0])


def _unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
