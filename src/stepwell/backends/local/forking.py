"""Whether a fork of this process can be trusted not to hang."""

import os
import sys
import threading
import time

# Threads that importing a library starts, and that a child doesn't miss.
_HARMLESS_NATIVE = ("jemalloc_bg_thd", "ZMQbg/", "polars-ooc-clea")
_HARMLESS_MODULES = ("ipykernel", "IPython", "tqdm", "debugpy", "_pydev", "pydevd", "zmq")
_HARMLESS_NAMES = ("stepwell-", "IOPub", "Shell channel", "Control", "MainThread", "asyncio_")
_EXITING = 0x4
_ENDING_SECONDS = 0.5


def _is_harmless(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None)
    modules = type(thread).__module__, getattr(target, "__module__", None) or ""
    return thread.name.startswith(_HARMLESS_NAMES) or any(
        module.startswith(_HARMLESS_MODULES) for module in modules
    )


def has_users_threads() -> bool:
    """Whether another thread of Python may be doing the project's work."""
    current = threading.current_thread()
    return not all(each is current or _is_harmless(each) for each in threading.enumerate())


def fork_is_safe() -> bool:
    """Ask just after a fork: libraries that survive one, like OpenBLAS, end their threads."""
    if sys.platform != "linux":
        return False
    if has_users_threads():
        return False
    threads = threading.enumerate()
    # In a fork, Python 3.11 still has the parent's number for the current thread.
    known = {str(threading.get_native_id()), *(str(thread.native_id) for thread in threads)}
    try:
        names = (_name(tid) for tid in os.listdir("/proc/self/task") if tid not in known)
        return all(name is None or name.startswith(_HARMLESS_NATIVE) for name in names)
    except OSError:
        return False


def _name(tid: str) -> str | None:
    """None for a thread that has ended, or is ending.

    One that Python has just joined has some way to go yet, so a running one gets a moment.
    """
    deadline = time.monotonic() + _ENDING_SECONDS
    while True:
        try:
            with open(f"/proc/self/task/{tid}/stat", "rb") as file:
                name, _, rest = file.read().partition(b"(")[2].rpartition(b")")
        except (FileNotFoundError, ProcessLookupError):
            return None
        state, *fields = rest.split()
        if int(fields[5]) & _EXITING:
            return None
        if state == b"S" or time.monotonic() > deadline:
            return name.decode(errors="replace")
        time.sleep(0.001)
