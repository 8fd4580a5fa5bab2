"""What the driver and a job leave for each other in the store."""

from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from stepwell.filesystems.volume import Volume
from stepwell.model import serial
from stepwell.model.attempts import Remains
from stepwell.model.errors import StorageError
from stepwell.model.graph import Node
from stepwell.model.randomness import Stream
from stepwell.model.reads import Uncheckable
from stepwell.model.records import Failure, MetricPoint, Reason, Result, StoredFile
from stepwell.model.values import Value
from stepwell.reuse.visibility import MachineIdentity
from stepwell.store.store import INTERNAL, Store

if TYPE_CHECKING:
    from stepwell.execute.monitor.results import (
        TaskOutcome,  # slow to import, for a job's first stage
    )

_JOBS = f"{INTERNAL}/jobs"
# The labels that hold secrets, as JSON.
LABELS_VARIABLE = "STEPWELL_JOB_LABELS"


class ShippedCode(Struct):
    """The driver's print of a task's code."""

    parts: dict[str, str]
    sources: dict[str, str]
    modules: list[str]
    covered: list[str]
    uncheckable: list[Uncheckable]


class JobTask(Struct):
    index: int
    attempt: int
    item: Value | None
    code: int  # in `JobSpec.codes`
    repeat: str
    stream: Stream


class JobSpec(Struct):
    """Shared by the jobs of an array. It holds no secret: variables go through the engine."""

    node: Node
    fixed: dict[str, Value]
    facts: dict[str, str]
    labels: dict[str, str]
    metrics: dict[str, dict[str, object]]
    folder: str
    forced: str
    resumed: bool
    image: str
    resources: dict[str, float]
    grace: float
    observe: str
    codes: list[ShippedCode]
    expects_same_code: bool
    root: str  # the driver's
    files: list[StoredFile] | None  # None if the job runs in that root
    path: list[str]  # where the project's modules are, relative to the root if they lie in it
    entry: tuple[str, str] | None
    script: str  # the name of the driver's `__main__`
    granted: list[str] = []  # the variables that only tell a step its resources
    one_by_one: bool = False  # each task's end is in the store before the next begins


class Done(Struct, omit_defaults=True):
    index: int
    outcome: Literal["done", "skipped", "failed"]
    seconds: float = 0
    watched_seconds: float = 0
    reused: bool = False
    result: Result | None = None
    failure: Failure | None = None
    metrics: list[MetricPoint] = []
    reasons: list[Reason] = []
    notes: list[str] = []
    keys: list[str] = []
    log: Value | None = None  # of a task that failed
    outputs: list[StoredFile] = []  # likewise

    @classmethod
    def of(cls, filed: "TaskOutcome", store: Store) -> "Done":
        from stepwell.execute.failures import fit_to_store

        report = filed.report
        done = cls(report.index, report.outcome, report.seconds, report.watched_seconds)
        done.result, done.notes, done.keys = filed.result, filed.notes, filed.keys
        if report.failure:
            done.failure, done.metrics = fit_to_store(report.failure, filed.log), report.metrics
            done.log, done.outputs = store.values.of_bytes(filed.log), report.outputs
        return done


class News(Struct, omit_defaults=True):
    started: MachineIdentity | None = None
    output: list[tuple[int, bytes]] = []
    done: list[Done] = []
    stopped: list[Remains] = []
    terminated: bool = False  # it got SIGTERM, and has saved what it could


class Ticket(Struct):
    """Written before the jobs are submitted, so that another driver can find them."""

    name: str
    target: str
    node: str
    batches: list[dict[int, tuple[str, int]]]  # each task's key and attempt, by its index
    handles: list[str] = []


class Mailbox:
    """Of the jobs that were submitted together."""

    def __init__(self, volume: Volume, run_id: str, name: str) -> None:
        self._volume = volume
        self._folder = f"{_JOBS}/{run_id}/{name}"

    def put_work(self, spec: JobSpec, batches: list[list[JobTask]]) -> None:
        work = [(f"{self._folder}/tasks-{n}", serial.dumps(b)) for n, b in enumerate(batches)]
        self._volume.put_many([(f"{self._folder}/spec", serial.dumps(spec)), *work])

    def get_work(self, job: int) -> tuple[JobSpec, list[JobTask]]:
        spec, tasks = self._volume.get_many([f"{self._folder}/spec", f"{self._folder}/tasks-{job}"])
        if spec is None or tasks is None:
            raise StorageError(
                f"the job can't find its work in {self._volume.url(self._folder)}",
                "The target must see the same store as the driver: use a bucket, or a folder "
                "that is mounted at the same path.",
            )
        return serial.loads(spec, JobSpec), serial.loads(tasks, list[JobTask])

    def put_ticket(self, ticket: Ticket) -> None:
        self._volume.put(f"{self._folder}/ticket", serial.dumps(ticket))

    def news_key(self, job: int, number: int) -> str:
        return f"{self._folder}/news-{job}-{number}"

    def step_id(self) -> str:
        spec = serial.loads_or_none(self._volume.get(f"{self._folder}/spec"), JobSpec)
        return spec.node.id if spec else ""

    def all_news(self) -> list[News]:
        """Each job's news is in the order in which it was sent."""
        names = [name for name in self._volume.children(self._folder) if name.startswith("news-")]
        names.sort(key=lambda name: (len(name), name))
        found = self._volume.get_many([f"{self._folder}/{name}" for name in names])
        return [serial.loads_or_none(data, News) or News() for data in found]

    def ended_tasks(self) -> set[int]:
        return {done.index for each in self.all_news() for done in each.done}

    def refresh(self) -> None:
        """NFS remembers that a file was missing, until its folder is listed."""
        if self._volume.local_path(self._folder):
            self._volume.children(self._folder)

    def remove(self) -> None:
        self._volume.remove_tree(self._folder)


def remove_all(volume: Volume, run_id: str) -> None:
    volume.remove_tree(f"{_JOBS}/{run_id}")


def mailboxes(volume: Volume, run_id: str) -> list[Mailbox]:
    return [Mailbox(volume, run_id, name) for name in volume.children(f"{_JOBS}/{run_id}")]


def tickets(volume: Volume, run_id: str) -> list[Ticket]:
    """Those of a run's jobs that no driver has seen to their end."""
    folder = f"{_JOBS}/{run_id}"
    found = volume.get_many([f"{folder}/{name}/ticket" for name in volume.children(folder)])
    return [ticket for data in found if (ticket := serial.loads_or_none(data, Ticket))]
