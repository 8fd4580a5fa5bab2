"""The file to which the tracer and every hooked process append what they see."""

from __future__ import annotations

import fcntl
import marshal
import os
from collections.abc import Iterator
from typing import Any

Event = tuple[str, str, Any]  # what happened, to what, and a detail


class Op:
    """What happened. For a path, the detail is its state just before, unless noted."""

    READ = "read"
    UPDATE = "update"  # opened to read and write; only the outcome tells which it did
    CREATE = "create"  # earlier content is gone, or at least wasn't read
    APPEND = "append"
    REMOVE = "remove"
    MKDIR = "mkdir"
    SYMLINK = "symlink"  # detail: the target
    HARDLINK = "hardlink"  # a read that also moves the file's ctime
    ARRIVE = "arrive"  # a folder was renamed to this path
    STAT = "stat"
    LSTAT = "lstat"
    LOOK = "look"  # nothing but its existence was seen
    LIST = "list"  # detail: the names
    EXECUTE = "execute"
    CHMOD = "chmod"
    MENTION = "mention"  # may be read where hooks can't see it

    # What Python knows about the purpose of a call on a path.
    PROBE = "probe"  # the next stat only asks whether it exists
    ASK = "ask"  # the user's code wants to know; detail: its file and line, if it is Python
    ASIDE = "aside"  # the next look can't tell whether there is a file; detail: nor a folder
    LISTER = "lister"  # the user's code makes the next listing; detail: its file and line
    MATCH = "match"  # the next listing only serves these patterns
    TEMPORARY = "temporary"
    TOUCH = "touch"  # the next CREATE keeps what the file holds
    CLEAR = "clear"  # the folder is about to be removed with all that it holds
    TAPPED = "tapped"  # what goes through the last opening to append is reported as WROTE
    WROTE = "wrote"  # detail: the start, end and CRC of each span of appended bytes
    TELL = "tell"  # the writer asked where it is, as to decide on a header

    NOTE = "note"  # This is a read of any kind. The detail has the kind and what was found.
    ENV = "env"
    ENV_COPY = "env copy"  # subject: a token; detail: the names that the copying code spells out
    ENV_PASSED = "env passed"  # the copy with this token went to a child process
    LIBRARY = "library"
    IMPORT = "import"  # subject: a module, or `module:name` for one of its definitions
    CONNECT = "connect"
    LISTEN = "listen"
    FORK = "fork"
    WORKER = "worker"  # a pool's fresh interpreter, which imports the project from disk
    UNCHECKABLE = "uncheckable"  # detail: its kind
    PAUSE = "pause"  # until RESUME, events are those of a run that the step has started
    RESUME = "resume"
    COST = "cost"  # detail: seconds


APPENDING = frozenset({Op.APPEND, Op.TAPPED, Op.WROTE, Op.TELL})

# A writer leaves out repeated reads only after this many events, and a process whose journal
# is this long serves no further map item, so no item loses a read to an earlier one.
BUSY = 10_000

WHOLE = "os.environ"  # in place of a variable's name: all of them

# Calls on these paths fail harmlessly, and tell the tracer to ignore the calling thread.
MUTE = "/proc/stepwell/mute"
UNMUTE = "/proc/stepwell/unmute"
# One on this path tells it to let go of the calling process, which another keeper will trace.
RELEASE = "/proc/stepwell/release"
# As the folder of a stat on an absolute path it has no effect, and the filter lets that call pass.
UNSTOPPED = -0x53570000

_FORMAT = 4  # of marshal; a child may be another version of Python
_CHUNK = 1 << 20


def raise_if_signalled(error: OSError) -> None:
    """An error with no number came from a step's signal handler, as a TimeoutError may."""
    if error.errno is None:
        raise error


class Journal:
    """One record is one `write`, so those of different processes never mix."""

    def __init__(self, path: str, private: bool = False) -> None:
        self.path = path
        self._private = private  # no user's code runs in this process
        self.written = 0
        self._reads: set[Event] = set()
        self._offset = 0
        self._open()

    def _open(self) -> None:
        low = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            # Out of the way of code that expects the lowest descriptors to be free.
            floor = min(100, abs(os.sysconf("SC_OPEN_MAX")) // 2)
            self.fd = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, floor)
        finally:
            os.close(low)
        self._identity = os.fstat(self.fd)

    def _descriptor(self) -> int:
        # A step may close descriptors that it doesn't own, and the number may be used again.
        try:
            if self._private or os.path.samestat(os.fstat(self.fd), self._identity):
                return self.fd
        except OSError as error:
            raise_if_signalled(error)
        self._open()
        return self.fd

    def add(self, op: str, subject: str, detail: Any = None) -> None:
        event = (op, subject, detail)
        if self.written > BUSY and op == Op.READ:
            if event in self._reads:
                return
            self._reads.add(event)
        self.written += 1
        body = marshal.dumps(event, _FORMAT)
        record = len(body).to_bytes(4, "little") + body
        if os.write(self._descriptor(), record) < len(record):
            raise OSError(f"no room to note what the step reads, in {self.path}")

    def skip(self, to: int | None = None) -> None:
        """Pass over what has been written so far, or up to this offset."""
        self._offset = os.lseek(self._descriptor(), 0, os.SEEK_END) if to is None else to

    def news(self) -> Iterator[Event]:
        """The records since the last `skip` or `news`."""
        fd = self._descriptor()
        end = os.lseek(fd, 0, os.SEEK_END)
        while self._offset < end:
            size = 4 + int.from_bytes(os.pread(fd, 4, self._offset), "little")
            chunk = os.pread(fd, max(size, min(_CHUNK, end - self._offset)), self._offset)
            if len(chunk) < size:
                return
            start = 0
            while start + size <= len(chunk):
                yield marshal.loads(chunk[start + 4 : start + size])
                start += size
                size = 4 + int.from_bytes(chunk[start : start + 4], "little")
            self._offset += start

    def close(self) -> None:
        os.close(self.fd)
