"""What is kept of a task without a result: its remains, and what led to its checkpoint."""

from msgspec import Struct

from stepwell.model.reads import Read, Uncheckable
from stepwell.model.records import DriverIdentity, MetricPoint, StoredFile


class Remains(Struct, omit_defaults=True):
    """What a task had logged and saved when it ended without a result."""

    index: int
    metrics: list[MetricPoint] = []
    outputs: list[StoredFile] = []


class Attempt(Struct, omit_defaults=True):
    """One try at a task that has a checkpoint. Its reads include those of the tries before it."""

    key: str
    run_id: str
    experiment: str
    driver: DriverIdentity  # the process that hosts the task
    heartbeat: float
    number: int = 0  # the tries that have had this checkpoint before
    ended: bool = False
    stamp: str = ""  # of the checkpoint's files, as they were when the reads were taken
    events: int = 0  # how many the observer had noted when the files first had that stamp
    seen: str = ""  # a digest of those events
    reads: list[Read] = []
    uncheckable: list[Uncheckable] = []
    changed: list[str] = []  # inputs that something else changed while the task ran
    altered: list[Read] = []  # inputs that the task changed itself, as it left them
    found: list[Read] = []  # those of them that it only added to, as it first found them
    consumed: list[str] = []  # those of them that it rewrote or removed
    written: list[str] = []  # the files that it wrote outside its own folders
    earlier_metrics: list[MetricPoint] = []
    metrics: list[MetricPoint] = []
