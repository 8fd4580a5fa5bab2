"""Whether the driver of a run is still there."""

import os
import re
import sys
import time
from contextlib import suppress
from functools import cache

from stepwell.fingerprint.files import digest_bytes
from stepwell.model.records import DriverIdentity, RunRecord, TaskRecord

HEARTBEAT_SECONDS = 20
SILENT_SECONDS = 6 * HEARTBEAT_SECONDS


@cache
def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    name = os.uname().nodename
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{name} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return name


def _birth(pid: int) -> str | None:
    """What tells a process from a later one with its id. None if there is no such process."""
    try:
        if sys.platform != "linux":
            os.kill(pid, 0)
            return ""
        with open(f"/proc/{pid}/stat", "rb") as status:
            fields = status.read().rpartition(b")")[2].split()
    except PermissionError:
        return ""
    except OSError:
        return None
    return None if fields[0] == b"Z" else fields[19].decode()


def this_driver() -> DriverIdentity:
    return DriverIdentity(_machine(), os.getpid(), _birth(os.getpid()) or "")


def process_mark() -> str:
    """Give the start of a name for this process's folders, as a killed one can't remove them.

    Containers and machines may share a folder, and can't see each other's processes.
    """
    return f"{digest_bytes(_machine().encode())[:16]}-{os.getpid()}-"


def has_ended(name: str) -> bool | None:
    """Whether the process whose mark starts the name has ended. None if that can't be seen."""
    mark = re.match(rf"{process_mark()[:17]}(\d{{1,9}})-", name)
    return _birth(int(mark[1])) is None if mark else None


def is_ahead(moment: float) -> bool:
    """Whether a clock that was far ahead gave this time, which then says nothing about age."""
    return moment > time.time() + SILENT_SECONDS


def has_died(run: RunRecord) -> bool:
    """Whether its driver never ended it. A run that was cancelled after that has no counts."""
    return run.status == "interrupted" or (run.status == "cancelled" and not run.counts)


def is_alive(run: RunRecord | TaskRecord) -> bool:
    if run.driver.machine == _machine():
        return _birth(run.driver.pid) in (run.driver.born, "")
    return abs(time.time() - run.heartbeat) < SILENT_SECONDS
