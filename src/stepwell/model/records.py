"""What the store keeps about results and runs. These structs are the store's format."""

from typing import Literal

from msgspec import Struct

from stepwell.model.effects import Effects
from stepwell.model.reads import Read, Uncheckable
from stepwell.model.values import Value

RunStatus = Literal["running", "succeeded", "failed", "cancelled", "interrupted"]
StepStatus = Literal[
    "waiting", "running", "ran", "reused", "skipped", "failed", "blocked", "cancelled"
]

FailureKind = Literal[
    "error",
    "timeout",
    "crash",
    "memory",
    "input",
    "storage",
    "damaged",
    "image",
    "unschedulable",
    "preempted",
]

# Name, value and position in its series. NaN and the infinities are kept as text.
MetricPoint = tuple[str, bool | int | float | str, int | float | None]


class Reason(Struct, frozen=True, omit_defaults=True):
    """Why a step ran. For code, `before` and `after` name the stored code descriptions."""

    kind: str
    subject: str
    detail: str = ""
    before: str = ""
    after: str = ""


class Input(Struct, frozen=True, array_like=True):
    digest: str
    summary: str


class CodeDescription(Struct):
    """The named parts of a key's code, stored once for all the results that share them."""

    parts: dict[str, str]
    sources: dict[str, str]


class StoredFile(Struct, frozen=True, omit_defaults=True):
    """A file that a step left, or what else it did to a path."""

    path: str
    digest: str = ""
    size: int = 0
    executable: bool = False
    link: str = ""
    folder: bool = False
    private: bool = False  # only its owner may read it, and not just because of the umask
    appended: bool = False  # the content is what the step added to the file's end
    data: bytes | None = None  # those bytes, in place of an object, if they are few
    removed: bool = False  # the step left nothing here
    cleared: bool = False  # the step removed all that this folder held
    wary: bool = False  # the step looked first, and may do otherwise if something else is there


class Result(Struct, omit_defaults=True):
    """One execution of a task, with all that is needed to decide on it and to stand in for it."""

    key: str
    python: str
    code: str
    inputs: dict[str, Input]
    run_id: str
    step_id: str
    finished: float
    seconds: float
    value: Value | None = None  # None if the step raised Skip
    skip_reason: str = ""
    image: str = ""
    reads: list[Read] = []
    uncheckable: list[Uncheckable] = []
    fetched: list[str] = []  # content digests of the remote arguments that it opened
    metrics: list[MetricPoint] = []
    log: Value | None = None
    outputs: list[StoredFile] = []  # in output_dir
    written: list[StoredFile] = []  # elsewhere
    effects: Effects | None = None
    rules: int = 1  # the version of the reuse rules that it was stored under


class Failure(Struct, omit_defaults=True):
    kind: FailureKind
    message: str
    traceback: str = ""
    hint: str = ""
    log_tail: str = ""


class FailedItem(Struct):
    index: int
    item: str
    failure: Failure


class StepRecord(Struct, omit_defaults=True):
    """A step within one run. The journal holds a line for each change of it."""

    id: str
    name: str
    status: StepStatus
    target: str
    folder: str = ""
    needs: list[str] = []
    reasons: list[Reason] = []
    metrics: dict[str, list[MetricPoint]] = {}  # by item index; "" for a plain step
    series: Value | None = None  # holds `metrics` in place of the journal, if they are many
    items: dict[str, int] | None = None
    total: int = 0
    failed_items: list[FailedItem] = []
    value: Value | None = None
    files: list[StoredFile] = []
    results: Value | None = None  # a line for each stored result: its key, and the run that made it
    origin: str = ""  # the run that a reused result came from
    started: float = 0
    seconds: float = 0
    saved_seconds: float = 0
    task_seconds: float = 0  # of all its tasks together
    watched_seconds: float = 0  # an estimate of how much of that went to watching
    attempts: int = 0
    failure: Failure | None = None
    skip_reason: str = ""
    notes: list[str] = []

    @property
    def watching_share(self) -> float:
        """The part of its time that went to watching, if that is worth telling, else 0."""
        share = self.watched_seconds / self.task_seconds if self.task_seconds >= 1 else 0
        return round(min(share, 1), 2) if share > 0.1 else 0


class DriverIdentity(Struct, frozen=True):
    machine: str
    pid: int
    born: str


class TaskRecord(Struct):
    """One of the tasks into which a platform splits an exported run."""

    status: RunStatus
    heartbeat: float
    driver: DriverIdentity


class Launch(Struct, omit_defaults=True):
    """The command line of a run, for `resume`."""

    file: str  # relative to the root
    pipeline: str
    root: str
    params: dict[str, str] = {}
    withheld: list[str] = []  # parameters that held secrets, and must be given again
    no_cache: bool = False
    refresh: list[str] = []
    until: str | None = None
    jobs: int | None = None
    options: dict[str, list[str]] = {}  # those that the file's format adds


class RunRecord(Struct, omit_defaults=True):
    id: str
    status: RunStatus
    pipeline: str
    experiment: str
    started: float
    heartbeat: float
    driver: DriverIdentity
    labels: dict[str, str] = {}
    params: dict[str, str] = {}  # as JSON text
    profile: str | None = None
    launch: Launch | None = None
    parent: str = ""  # the run whose step has called `sw.run`
    platform: str = ""  # what runs an exported pipeline, in place of a driver
    export: str = ""  # a slow digest of the export and the parameters, equal for all its tasks
    survivors: list[str] = []  # jobs whose end couldn't be confirmed
    finished: float | None = None
    counts: dict[str, int] = {}
    result: Value | None = None
    failure: Failure | None = None  # of the run itself, outside any step
