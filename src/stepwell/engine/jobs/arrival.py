"""A job's first stage: fetch the work and the project, then start afresh to import it.

A bucket's client has threads, which must not be there when the project is imported and forked.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from stepwell.backends.protocol import INDEX_VARIABLE
from stepwell.engine.jobs.mailbox import Mailbox
from stepwell.model import serial
from stepwell.model.records import StoredFile
from stepwell.storage.mirror import inside
from stepwell.store.store import Store

WORK_FILE = "work.json"


def arrive(store_url: str, run_id: str, name: str) -> NoReturn:
    number = int(os.environ.get(INDEX_VARIABLE, "0"))
    store = Store(store_url, Path("/"), create=False)
    spec, tasks = Mailbox(store.volume, run_id, name).get_work(number)
    folder = Path(os.path.realpath(tempfile.mkdtemp(prefix="stepwell-job-")))
    if spec.files is not None:
        root = folder / "project" / (os.path.basename(spec.root) or "root")
        root.mkdir(parents=True)

        def fetch(file: StoredFile) -> None:
            target = inside(root, file.path)
            if file.folder:
                target.mkdir(exist_ok=True)
            elif file.link:
                target.symlink_to(file.link)
            else:
                store.objects.copy_to(file.digest, target)
                target.chmod(0o755 if file.executable else 0o644)

        store.objects.each(fetch, spec.files)
        spec.root = str(root)
    store.close()
    (folder / WORK_FILE).write_bytes(serial.dumps((spec, tasks)))
    resume = [sys.executable, "-P", "-m", "stepwell.job", *sys.argv[1:], str(number), str(folder)]
    os.execv(sys.executable, resume)
