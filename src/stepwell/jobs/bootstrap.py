"""A job's first stage: fetch the work and the project, then start afresh to import it.

A bucket's client has threads, which must not be there when the project is imported and forked.
"""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NoReturn

from stepwell.backends.protocol import INDEX_VARIABLE
from stepwell.filesystems.locate import open_volume
from stepwell.filesystems.mirror import inside
from stepwell.jobs.mailbox import Mailbox
from stepwell.model import serial
from stepwell.model.records import StoredFile
from stepwell.store.objects import Objects
from stepwell.store.store import Store
from stepwell.store.upkeep.job_folders import new_job_folder

WORK_FILE = "work.json"


def fetch_files(objects: Objects, files: Sequence[StoredFile], root: Path) -> None:
    root.mkdir(parents=True)
    objects.each(partial(_fetch, objects, root), files)


def _fetch(objects: Objects, root: Path, file: StoredFile) -> None:
    target = inside(root, file.path)
    if file.folder:
        target.mkdir(exist_ok=True)
    elif file.link:
        target.symlink_to(file.link)
    else:
        objects.copy_to(file.digest, target)
        target.chmod(0o755 if file.executable else 0o644)


def arrive(store_url: str, run_id: str, name: str) -> NoReturn:
    number = int(os.environ.get(INDEX_VARIABLE, "0"))
    # The work comes first, so that no store is made on a machine that doesn't see the driver's.
    volume = open_volume(store_url, Path("/"))
    mailbox = Mailbox(volume, run_id, name)
    spec, tasks = mailbox.get_work(number)
    if volume.get(mailbox.news_key(number, 0)) is not None:
        # Its engine has started it again after pre-emption. Only the driver may do that.
        sys.exit(128 + signal.SIGTERM)
    folder = new_job_folder()
    if spec.files is not None:
        root = folder / "project" / (os.path.basename(spec.root) or "root")
        try:
            with closing(Store(store_url, Path("/"), create=True)) as store:
                fetch_files(store.objects, spec.files, root)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        spec.root = str(root)
    (folder / WORK_FILE).write_bytes(serial.dumps((spec, tasks)))
    resume = [sys.executable, "-P", "-m", "stepwell.job", *sys.argv[1:], str(number), str(folder)]
    os.execv(sys.executable, resume)
