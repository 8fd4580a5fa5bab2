"""What a batch's folder tells of its current task, for when the task can't report it."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from stepwell.execute import messages as m
from stepwell.model import serial
from stepwell.model.records import DriverIdentity, TaskRecord
from stepwell.model.urls import without_credentials
from stepwell.observe.hooks.journal import Event, Journal, Op
from stepwell.observe.hooks.recorder import recorder
from stepwell.store.liveness import is_alive

_FILE = "task"
_PATIENCE_SECONDS = 5
_UNSEEN_SECONDS = 1


class Logbook(Struct):
    """A task writes this as it begins. The notes and the journal beside it say what it did next."""

    folder: str
    keeper: DriverIdentity  # the process that outlives all of the task's own
    run_id: str
    step_id: str
    index: int
    key: str
    root: str
    output_dir: str
    checkpoint: str
    declared: list[str]  # the paths that its key covers
    variables: list[str]  # those that count whether or not it is seen to read them
    is_traced: bool
    places: list[str]  # where its files and folders lie
    circumstances: dict[str, str]  # by kind of read, a digest of all that it could find
    began: float
    journal_start: int
    notes_start: int

    def notes(self, kind: str) -> list[Any]:
        with suppress(FileNotFoundError), open(Path(self.folder, m.NOTES_FILE), "rb") as file:
            file.seek(self.notes_start)
            notes: Iterator[Any] = m.take_frames(bytearray(file.read()))
            return [note for found, note, *_ in notes if found == kind]
        return []

    @property
    def journal(self) -> Path:
        return Path(self.folder, m.JOURNAL_FILE)

    def events(self) -> list[Event]:
        with closing(Journal(str(self.journal), private=True)) as journal:
            journal.skip(self.journal_start)
            return list(journal.news())

    def shared_imports(self) -> list[Event]:
        """An import has its effects once, so all count if other tasks have had the process."""
        with closing(Journal(str(self.journal), private=True)) as journal:
            events = journal.news() if self.journal_start else ()
            return [event for event in events if event[0] in (Op.IMPORT, Op.LIBRARY)]

    def end(self, checkpoint: Path) -> float:
        """When its processes ended. If the keeper died with them, their last files tell roughly."""
        with suppress(FileNotFoundError):
            return Path(self.folder, m.LAST_OUTPUT_FILE).stat().st_ctime
        folders = Path(self.folder), Path(self.output_dir), checkpoint
        moments = (path.lstat().st_ctime for folder in folders for path in folder.rglob("*"))
        return max(moments, default=self.began) + _UNSEEN_SECONDS

    def has_ended(self) -> bool:
        """Whether its processes are gone. They get a moment to save their work."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while is_alive(TaskRecord("running", 0, self.keeper)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True


class LogbookFile:
    """The task process's side. Each task replaces the entry of the one before it."""

    def __init__(self, folder: Path, keeper: DriverIdentity) -> None:
        self._folder, self._keeper = str(folder), keeper
        flags = os.O_RDWR | os.O_CREAT
        self._entry, self._journal, self._notes = (
            os.open(folder / name, flags, 0o600) for name in (_FILE, m.JOURNAL_FILE, m.NOTES_FILE)
        )

    def begin(
        self, batch: m.BatchSpec, task: m.TaskSpec, declared: list[str], places: list[str]
    ) -> None:
        logbook = Logbook(
            folder=self._folder,
            keeper=self._keeper,
            run_id=batch.facts["run_id"],
            step_id=batch.facts["step_id"],
            index=task.index,
            key=task.key,
            root=batch.root,
            output_dir=f"{batch.outputs}/{task.index}/out",
            checkpoint=task.checkpoint.removeprefix(f"{batch.checkpoints}/"),
            declared=declared,
            variables=batch.env,
            is_traced=recorder.traced,
            places=list(map(without_credentials, places)),
            circumstances=batch.circumstances,
            began=time.time(),
            journal_start=os.lseek(self._journal, 0, os.SEEK_END),
            notes_start=os.lseek(self._notes, 0, os.SEEK_END),
        )
        os.pwrite(self._entry, serial.dumps(logbook) + b"\n", 0)


def logbook_in(folder: Path) -> Logbook | None:
    with suppress(OSError), open(folder / _FILE, "rb") as file:
        # The notes are pickles, so those of another user aren't read.
        if os.fstat(file.fileno()).st_uid == os.getuid():
            return serial.loads_or_none(file.readline(), Logbook)
    return None


def all_logbooks(local: Path) -> list[Logbook]:
    """Those of the batches that are running, and of those whose host has died. Oldest first."""
    found = (logbook_in(path.parent) for path in local.glob(f"scratch/*/*/{_FILE}"))
    return sorted(filter(None, found), key=lambda logbook: logbook.began)
