"""The first stage of a job or an exported task: it fetches the project, and then starts afresh.

A bucket's client has threads, which must not be there when the project is imported and forked.
So the first stage leaves its work in a temporary folder, and replaces itself with the second.
"""

import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import NoReturn, TypeVar

from stepwell.filesystems.paths import inside
from stepwell.filesystems.volume import open_volume
from stepwell.jobs.mailbox import JobMailbox, JobUpdate
from stepwell.jobs.nodes import Nodes, place_of_job
from stepwell.model import serial
from stepwell.model.debug import debug
from stepwell.model.records import StoredFile
from stepwell.store.liveness import new_job_folder
from stepwell.store.objects import Objects
from stepwell.store.store import Store

T = TypeVar("T")

_RESTARTED = "--restarted"
_WORK_FILE = "work.json"


def restart(
    command: Sequence[str],
    work: object,
    fetch: Callable[[Path], None],
    python: str = sys.executable,
) -> NoReturn:
    """Call `fetch` with a new folder, and become `python -m COMMAND`, which gets the work."""
    folder = new_job_folder()
    try:
        fetch(folder)
        (folder / _WORK_FILE).write_bytes(serial.dumps(work))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    debug("starting afresh with the work in %s", folder)
    os.execv(python, [python, "-P", "-m", *command, _RESTARTED, str(folder)])


def is_restarted(argv: Sequence[str]) -> bool:
    """Tell whether these are the arguments of a second stage."""
    return list(argv[-2:-1]) == [_RESTARTED]


@contextmanager
def restarted(argv: Sequence[str], kind: type[T]) -> Iterator[tuple[T, Path]]:
    """Give the second stage its work and its folder, and remove that folder afterwards."""
    folder = Path(argv[-1])
    try:
        yield serial.loads((folder / _WORK_FILE).read_bytes(), kind), folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def project_copy(folder: Path, name: str) -> Path:
    """Return the place for the project within the folder. The copy keeps the project's name."""
    return folder / "project" / (name or "root")


def fetch_files(objects: Objects, files: Sequence[StoredFile], root: Path) -> None:
    debug("fetching the project's %d files and folders into %s", len(files), root)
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


def bootstrap_job(store_url: str, run_id: str, name: str) -> NoReturn:
    """Be a job's first stage. Its work is its number, how many updates it sent, and its tasks."""
    # The work comes first, so that no store is made on a machine that doesn't see the driver's.
    volume = open_volume(store_url, Path("/"))
    mailbox = JobMailbox(volume, run_id, name)
    spec = mailbox.get_spec()
    number, rank = place_of_job(mailbox, spec.call.nodes)
    spec.call.node_rank, tasks = rank, mailbox.get_tasks(number)
    nodes, updates = Nodes(mailbox, number, rank, spec.call.nodes), count()
    if nodes.has_arrived() if rank else volume.get(mailbox.update_key(number, 0)) is not None:
        # Its engine has started it again after pre-emption. Only the driver may do that.
        sys.exit(128 + signal.SIGTERM)

    def say(text: str) -> None:
        if not rank:
            mailbox.put_update(number, next(updates), JobUpdate(notice=text))

    python = sys.executable
    if spec.packages is not None:
        from stepwell.jobs.packages.environment import enter_environment

        python = enter_environment(spec.packages, Path(spec.root), volume, say)

    def fetch(folder: Path) -> None:
        if spec.files is not None:
            spec.root = str(project_copy(folder, os.path.basename(spec.root)))
            with closing(Store(store_url, Path("/"), create=True)) as store:
                fetch_files(store.objects, spec.files, Path(spec.root))
        if nodes.others:
            nodes.meet(spec)

    restart(["stepwell.job", *sys.argv[1:]], (number, next(updates), spec, tasks), fetch, python)
