"""These functions tell whether the process that wrote a record or made a folder is still alive.

There are no locks, so this is how a killed run is recognised and its folders are cleared. A process
on this machine is looked up by its id, and any other is known by its heartbeat.
"""

import os
import re
import shutil
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from stepwell.fingerprint.files import digest_bytes
from stepwell.model.attempts import Attempt
from stepwell.model.records import DriverIdentity, RunRecord, TaskRecord

HEARTBEAT_SECONDS = 20
SILENT_SECONDS = 6 * HEARTBEAT_SECONDS
_JOB_FOLDER = "stepwell-job-"


@cache
def _machine() -> str:
    """Return text that is equal for two processes only if they see the same process ids."""
    name = os.uname().nodename
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{name} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return name


def _birth(pid: int) -> str | None:
    """Return what tells a process from a later one with its id, or None if there is none."""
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
    """Return the identity of this process, for the records that it writes."""
    return DriverIdentity(_machine(), os.getpid(), _birth(os.getpid()) or "")


def process_began() -> float:
    """Return the time by which this process had started, or 0 where that isn't known."""
    if sys.platform != "linux" or not (ticks := _birth(os.getpid())):
        return 0
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (int(ticks) + 1) / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def process_mark() -> str:
    """Give the start of a name for this process's folders, as a killed one can't remove them.

    Containers and machines may share a folder, and can't see each other's processes.
    """
    return f"{digest_bytes(_machine().encode())[:16]}-{os.getpid()}-"


def has_ended(name: str) -> bool | None:
    """Tell whether the process whose mark starts the name has ended, or None if that is unseen."""
    mark = re.match(rf"{process_mark()[:17]}(\d{{1,9}})-", name)
    return _birth(int(mark[1])) is None if mark else None


def is_ahead(moment: float) -> bool:
    """Tell whether a clock that was far ahead gave this time, which then says nothing of age."""
    return moment > time.time() + SILENT_SECONDS


def has_died(run: RunRecord) -> bool:
    """Tell whether the run's driver never ended it. One cancelled after that has no counts."""
    return run.status == "interrupted" or (run.status == "cancelled" and not run.counts)


def is_alive(record: RunRecord | TaskRecord | Attempt) -> bool:
    """Tell whether the process that keeps this record is still there."""
    if record.driver.machine == _machine():
        return _birth(record.driver.pid) in (record.driver.born, "")
    return abs(time.time() - record.heartbeat) < SILENT_SECONDS


def new_job_folder() -> Path:
    """Make a temporary folder for the job that this process runs, also after an `exec`."""
    import tempfile

    for folder in abandoned_job_folders():
        shutil.rmtree(folder, ignore_errors=True)
    return Path(os.path.realpath(tempfile.mkdtemp(prefix=_JOB_FOLDER + process_mark())))


def abandoned_job_folders() -> list[str]:
    """List this user's job folders on this machine whose processes have ended."""
    import tempfile

    with suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        return [entry.path for entry in entries if _is_abandoned(entry)]
    return []


def _is_abandoned(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(_JOB_FOLDER) and has_ended(entry.name.removeprefix(_JOB_FOLDER)):
        with suppress(OSError):
            return entry.is_dir(follow_symlinks=False) and entry.stat().st_uid == os.getuid()
    return False
