"""The temporary folders of jobs. Each names its process, since a killed one can't remove it."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from stepwell.fingerprint.files import digest_bytes
from stepwell.store.liveness import this_driver


def _prefix() -> str:
    """Containers and machines may share a folder, and can't see each other's processes."""
    return f"stepwell-job-{digest_bytes(this_driver().machine.encode())[:16]}-"


def new_job_folder() -> Path:
    """For this process, also after `exec`."""
    remove_job_folders(abandoned_job_folders())
    return Path(os.path.realpath(tempfile.mkdtemp(prefix=f"{_prefix()}{os.getpid()}-")))


def abandoned_job_folders() -> list[str]:
    found, pattern = [], re.compile(rf"{_prefix()}(\d{{1,9}})-\w+")
    with suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            if (name := pattern.fullmatch(entry.name)) and _is_abandoned(entry, int(name[1])):
                found.append(entry.path)
    return found


def remove_job_folders(folders: list[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(entry: os.DirEntry[str], pid: int) -> bool:
    with suppress(OSError):
        if entry.is_dir(follow_symlinks=False) and entry.stat().st_uid == os.getuid():
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return True
    return False
