"""The temporary folders of jobs. Each names its process, since a killed one can't remove it."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from stepwell.store.liveness import has_ended, process_mark

_PREFIX = "stepwell-job-"


def new_job_folder() -> Path:
    """For this process, also after `exec`."""
    remove_job_folders(abandoned_job_folders())
    return Path(os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX + process_mark())))


def abandoned_job_folders() -> list[str]:
    with suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        return [entry.path for entry in entries if _is_abandoned(entry)]
    return []


def remove_job_folders(folders: list[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(_PREFIX) and has_ended(entry.name.removeprefix(_PREFIX)):
        with suppress(OSError):
            return entry.is_dir(follow_symlinks=False) and entry.stat().st_uid == os.getuid()
    return False
