"""What processes on different machines leave for each other in the store.

The driver leaves a job its work, and the job answers with numbered updates. A job's first stage
imports this module, so it must stay quick to import.
"""

import os
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import Struct

from stepwell.authoring.context import Container
from stepwell.filesystems.paths import INTERNAL
from stepwell.filesystems.volume import Volume
from stepwell.jobs.packages.records import Inventory, Lock
from stepwell.model import serial
from stepwell.model.errors import DamagedError, StorageError
from stepwell.model.reads import Uncheckable
from stepwell.model.records import StoredFile
from stepwell.model.tasks import CallSpec, TaskOutcome, TaskSpec
from stepwell.reuse.visibility import MachineIdentity
from stepwell.store.format import dump_checked, load_checked

T = TypeVar("T")

# This variable gives a job, as JSON, the labels that hold secrets.
LABELS_VARIABLE = "STEPWELL_JOB_LABELS"
_JOBS = f"{INTERNAL}/jobs"


class ShippedCode(Struct):
    """The driver's fingerprint of a task's code, which a job compares with its own."""

    parts: dict[str, str]
    sources: dict[str, str]
    modules: list[str]
    covered: list[str]
    uncheckable: list[Uncheckable]


class JobSpec(Struct):
    """The description that the jobs of an array share, with all they need to import the project.

    It holds no secret, since variables go through the engine.
    """

    call: CallSpec
    metrics: dict[str, dict[str, object]]  # These are the metrics of the steps upstream.
    image: str
    grace: float
    observe: str
    codes: list[ShippedCode]
    expects_same_code: bool  # The driver believes that the import gives the same globals there.
    root: str  # This is the driver's root.
    files: list[StoredFile] | None  # This is None if the job runs in that root.
    path: list[str]  # Modules are found here. Folders in the root are relative to it.
    entry: tuple[str, str] | None  # The pipeline's module has this name and this file.
    script: str  # The driver's `__main__` has this name.
    granted: list[str]  # These variables only tell a step its resources.
    one_by_one: bool  # Each task's outcome must be in the store before the next one begins.
    packages: Lock | None = None  # The job runs in an environment of these.
    inventory: str = ""  # The driver wants that described. This stands for all that isn't pinned.
    container: Container | None = None  # A command starts this.
    shares_machine: bool = False  # All its nodes are on the driver's machine.


# These are one job's tasks, each with the position of its code in `JobSpec.codes`.
JobTasks = list[tuple[TaskSpec, int]]


class JobUpdate(Struct, omit_defaults=True):
    """All that has happened in a job since its previous update."""

    started: MachineIdentity | None = None  # Only the step's first update has this.
    inventory: Inventory = {}
    notice: str = ""  # This tells the user how the installation goes.
    output: list[tuple[int, bytes]] = []  # Each piece comes with the index of its task.
    outcomes: list[TaskOutcome] = []
    terminated: bool = False  # The job got SIGTERM, and has saved what it could.


class Ticket(Struct):
    """The record of an array of jobs. It is written first, so another driver can find them."""

    name: str
    target: str
    node: str
    batches: list[dict[int, tuple[str, int]]]  # Each task's index leads to its key and attempt.
    handles: list[str] = []


class Mailbox:
    """A folder of records in the store. Each has a checksum, so a damaged one is never trusted."""

    def __init__(self, volume: Volume, folder: str) -> None:
        self._volume = volume
        self._folder = folder

    def key(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def put(self, name: str, record: object) -> None:
        self._volume.put(self.key(name), dump_checked(record))

    def get(self, kind: type[T], names: Iterable[str]) -> list[T | None]:
        """Return the records, with None for each that is missing. A damaged one raises."""
        self.refresh()
        keys = list(map(self.key, names))
        found = zip(keys, self._volume.get_many(keys), strict=True)
        return [None if data is None else self._decode(key, data, kind) for key, data in found]

    def claim(self, name: str) -> bool:
        """Tell whether this process is the first to ask for a name."""
        own = os.urandom(8)
        return self._volume.create(self.key(name), own) == own

    def delete(self, name: str) -> None:
        self._volume.delete(self.key(name))

    def refresh(self) -> None:
        """List the folder, since until then NFS remembers that a file was missing."""
        if self._volume.local_path(self._folder):
            self._volume.children(self._folder)

    def _decode(self, key: str, data: bytes, kind: type[T]) -> T:
        if (record := load_checked(data, kind)) is None:
            raise DamagedError(f"{self._volume.url(key)} is damaged", "Start another run.")
        return record


class JobMailbox(Mailbox):
    """The mailbox of the jobs that were submitted together. Each job has a number within it."""

    def __init__(self, volume: Volume, run_id: str, name: str) -> None:
        super().__init__(volume, f"{_JOBS}/{run_id}/{name}")

    def put_work(self, spec: JobSpec, jobs: Sequence[JobTasks]) -> None:
        records = {"spec": spec, **{f"tasks-{n}": tasks for n, tasks in enumerate(jobs)}}
        self._volume.put_many(
            [(self.key(name), dump_checked(each)) for name, each in records.items()]
        )

    def get_spec(self) -> JobSpec:
        return self._get_work("spec", JobSpec)

    def get_tasks(self, job: int) -> JobTasks:
        return self._get_work(f"tasks-{job}", JobTasks)

    def _get_work(self, name: str, kind: type[T]) -> T:
        """Every job of an array fetches its work, so that lists no folder."""
        if (data := self._volume.get(self.key(name))) is None:
            raise StorageError(
                f"the job can't find its work in {self._volume.url(self._folder)}",
                "The target must see the same store as the driver: use a bucket, or a folder "
                "that is mounted at the same path.",
            )
        return self._decode(self.key(name), data, kind)

    def put_ticket(self, ticket: Ticket) -> None:
        self._volume.put(self.key("ticket"), serial.dumps(ticket))

    def update_key(self, job: int, number: int) -> str:
        return self.key(f"update-{job}-{number}")

    def put_update(self, job: int, number: int, update: JobUpdate) -> None:
        self._volume.put(self.update_key(job, number), dump_checked(update))

    def step_id(self) -> str:
        spec = load_checked(self._volume.get(self.key("spec")), JobSpec)
        return spec.call.node.id if spec else ""

    def all_updates(self) -> list[JobUpdate]:
        """Return the updates of all its jobs, each job's in the order in which they were sent."""
        names = [name for name in self._volume.children(self._folder) if name.startswith("update-")]
        names.sort(key=lambda name: (len(name), name))
        return list(map(read_update, self._volume.get_many(list(map(self.key, names)))))

    def ended_tasks(self) -> set[int]:
        outcomes = (outcome for update in self.all_updates() for outcome in update.outcomes)
        return {outcome.index for outcome in outcomes if outcome.status != "stopped"}

    def remove(self) -> None:
        self._volume.remove_tree(self._folder)


def read_update(data: bytes | None) -> JobUpdate:
    """Decode an update. A damaged one says nothing, so its tasks count as unfinished."""
    return load_checked(data, JobUpdate) or JobUpdate()


def mailboxes(volume: Volume, run_id: str) -> list[JobMailbox]:
    return [JobMailbox(volume, run_id, name) for name in volume.children(f"{_JOBS}/{run_id}")]


def remove_mailboxes(volume: Volume, run_id: str) -> None:
    volume.remove_tree(f"{_JOBS}/{run_id}")


def tickets(volume: Volume, run_id: str) -> list[Ticket]:
    """Return the tickets of a run's jobs that no driver has seen to their end."""
    found = volume.get_many([mailbox.key("ticket") for mailbox in mailboxes(volume, run_id)])
    return [ticket for data in found if (ticket := serial.loads_or_none(data, Ticket))]
