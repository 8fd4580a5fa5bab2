"""The store keeps a record of each attempt that led to a checkpoint."""

from msgspec import Struct

from stepwell.model.reads import Read, Traffic, Uncheckable
from stepwell.model.records import DriverIdentity, MetricPoint, Reason


class Attempt(Struct, omit_defaults=True):
    """One try at a task that has a checkpoint. Its reads include those of the tries before it."""

    key: str
    run_id: str
    experiment: str
    driver: DriverIdentity  # This process monitors the task.
    heartbeat: float
    number: int = 0  # So many tries have had this checkpoint before.
    ended: bool = False
    stamp: str = ""  # This stamps the checkpoint's files as they were when the reads were taken.
    events: int = 0  # The observer had noted so many when the files first had that stamp.
    seen: str = ""  # This is a digest of those events.
    reads: list[Read] = []
    uncheckable: list[Uncheckable] = []
    # On several nodes, it takes all of them to tell which of the last try's connections count.
    traffic: Traffic | None = None
    changed: list[str] = []  # Something else changed these inputs while the task ran.
    altered: list[Read] = []  # The task changed these inputs itself, and left them so.
    found: list[Read] = []  # It only added to these of them, and first found them so.
    consumed: list[str] = []  # It rewrote or removed these of them.
    written: list[str] = []  # It wrote these files outside its own folders.
    code: str = ""  # This object holds the description of its code.
    accepted: list[Reason] = []  # The user has kept its checkpoint across these changes.
    earlier_metrics: list[MetricPoint] = []
    metrics: list[MetricPoint] = []
