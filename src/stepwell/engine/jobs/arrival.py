"""A job's first stage: fetch the work and the project, then start afresh to import it.

A bucket's client has threads, which must not be there when the project is imported and forked.
"""

import os
import shutil
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NoReturn

from stepwell.backends.protocol import INDEX_VARIABLE
from stepwell.engine.jobs.mailbox import Mailbox
from stepwell.model import serial
from stepwell.model.records import StoredFile
from stepwell.storage.locate import open_volume
from stepwell.storage.mirror import inside
from stepwell.store.store import Store

WORK_FILE = "work.json"


def _fetch(store: Store, root: Path, file: StoredFile) -> None:
    target = inside(root, file.path)
    if file.folder:
        target.mkdir(exist_ok=True)
    elif file.link:
        target.symlink_to(file.link)
    else:
        store.objects.copy_to(file.digest, target)
        target.chmod(0o755 if file.executable else 0o644)


def arrive(store_url: str, run_id: str, name: str) -> NoReturn:
    number = int(os.environ.get(INDEX_VARIABLE, "0"))
    # The work comes first, so that no store is made on a machine that doesn't see the driver's.
    spec, tasks = Mailbox(open_volume(store_url, Path("/")), run_id, name).get_work(number)
    folder = Path(os.path.realpath(tempfile.mkdtemp(prefix="stepwell-job-")))
    if spec.files is not None:
        root = folder / "project" / (os.path.basename(spec.root) or "root")
        try:
            with closing(Store(store_url, Path("/"), create=True)) as store:
                root.mkdir(parents=True)
                store.objects.each(partial(_fetch, store, root), spec.files)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        spec.root = str(root)
    (folder / WORK_FILE).write_bytes(serial.dumps((spec, tasks)))
    resume = [sys.executable, "-P", "-m", "stepwell.job", *sys.argv[1:], str(number), str(folder)]
    os.execv(sys.executable, resume)
