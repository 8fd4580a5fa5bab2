"""Whether any process opens or reads a file, as the kernel's inotify tells it."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Reading through a memory map raises no event, but it needs an open.
_EVENTS = {0x01: "read", 0x20: "opened"}


@contextmanager
def accesses(path: Path) -> Iterator[set[str]]:
    """A set that holds what happened to the file, once the block has ended."""
    libc = ctypes.CDLL(None, use_errno=True)
    queue = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if queue < 0 or libc.inotify_add_watch(queue, os.fsencode(path), sum(_EVENTS)) < 0:
        raise OSError(ctypes.get_errno(), "can't watch with inotify", str(path))
    seen: set[str] = set()
    try:
        yield seen
        with suppress(BlockingIOError):
            while True:
                for _, mask, _, _ in struct.iter_unpack("iIII", os.read(queue, 1 << 16)):
                    seen.update(name for bit, name in _EVENTS.items() if mask & bit)
    finally:
        os.close(queue)
