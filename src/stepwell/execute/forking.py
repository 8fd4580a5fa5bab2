"""Tells whether a fork of this process can be trusted not to hang for want of a thread."""

import os
import sys
import threading
import time
import warnings

from stepwell.libraries import adapter_for, loaded_facts

# A fork misses none of these threads. The libraries' adapters name more of them.
_HARMLESS_THREADS = ("stepwell-", "MainThread", "asyncio_")
_HARMLESS_NATIVE_THREADS = ("jemalloc_bg_thd",)
_EXITING = 0x4  # The kernel sets this flag on a thread that is ending.
_ENDING_SECONDS = 0.5
_SOFT_PAUSE = 1


def can_fork() -> bool:
    """Fork once in vain, and tell whether a real fork would be safe."""
    with warnings.catch_warnings(action="ignore"):  # Python warns of the threads that are checked.
        if (pid := os.fork()) == 0:
            os._exit(0)
    os.waitpid(pid, 0)
    return fork_is_safe()


def end_idle_threads() -> None:
    """End OpenMP's pool, which a fork would wait for in vain. The next use starts it again."""
    from threadpoolctl import ThreadpoolController

    for library in ThreadpoolController().select(user_api="openmp").lib_controllers:
        if pause := getattr(library.dynlib, "omp_pause_resource_all", None):
            pause(_SOFT_PAUSE)


def has_users_threads() -> bool:
    """Tell whether another thread of Python may be doing the project's work."""
    current = threading.current_thread()
    return not all(each is current or _is_harmless(each) for each in threading.enumerate())


def _is_harmless(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None)
    modules = type(thread).__module__, getattr(target, "__module__", None) or ""
    names = *_HARMLESS_THREADS, *loaded_facts("harmless_thread_names")
    return thread.name.startswith(names) or any(
        adapter_for(module).has_harmless_threads for module in modules
    )


def fork_is_safe() -> bool:
    """Tell whether a fork of this process can be trusted not to hang for want of a thread.

    Ask just after a fork, since libraries that survive one have ended their threads then.
    """
    if sys.platform != "linux" or has_users_threads():
        return False
    threads = threading.enumerate()
    # In a fork, Python 3.11 still has the parent's number for the current thread.
    known = {str(threading.get_native_id()), *(str(thread.native_id) for thread in threads)}
    try:
        names = (_thread_name(tid) for tid in os.listdir("/proc/self/task") if tid not in known)
        harmless = *_HARMLESS_NATIVE_THREADS, *loaded_facts("harmless_native_threads")
        return all(name is None or name.startswith(harmless) for name in names)
    except OSError:
        return False


def _thread_name(tid: str) -> str | None:
    """Return a native thread's name, or None if it has ended or is ending.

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
