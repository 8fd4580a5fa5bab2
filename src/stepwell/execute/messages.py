"""What passes between a batch's host and its task process."""

import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stepwell.authoring.context import Container
from stepwell.model.attempts import Attempt
from stepwell.model.effects import Effects
from stepwell.model.graph import Callee, Graph
from stepwell.model.randomness import Seed, Stream
from stepwell.model.records import Failure, MetricPoint, StoredFile
from stepwell.model.values import Value
from stepwell.observe.observation import Observation

# In the batch's folder.
SPEC_FILE = "batch"
JOURNAL_FILE = "reads"
NOTES_FILE = "notes"
FETCHED_FILE = "fetched"  # touched whenever the task asks for remote data by its URL
LAST_OUTPUT_FILE = "output"  # what was printed after the host had died
_LENGTH_BYTES = 8
_BRIEF_SECONDS = 0.05


class Setting(Struct):
    """What a batch's target adds to it on this machine."""

    variables: dict[str, str] = {}
    container: Container | None = None  # for a command
    grace: float | None = None  # the seconds between a signal to end and SIGKILL


class TaskSpec(Struct):
    index: int
    attempt: int
    item: Value | None
    folder_url: str
    key: str
    checkpoint: str  # its folder, which ends in its name
    stream: Stream


class BatchSpec(Struct):
    """It holds no credentials: the host fetches all data."""

    expands: bool  # a dynamic pipeline, whose body is traced
    callee: Callee
    item_parameter: str
    fixed: dict[str, Value]
    tasks: list[TaskSpec]
    facts: dict[str, str]
    labels: dict[str, str]
    root: str
    store: str
    salt: str
    objects_url: str
    objects: str  # the folder with the objects that the arguments need
    outputs: str  # the folder for each task's `output_dir`
    own: list[str]  # folders in which nothing counts as a read
    observe: str
    env: list[str]
    code: dict[str, str]  # the parts of the function's own print
    mentioned: list[str]
    modules: list[str]
    descriptors: list[int]
    marker: bytes  # ends each task's share of the output
    interactive: bool
    resources: dict[str, float]
    seeds: dict[str, Seed]
    watched: list[str]
    checkpoints: str  # the folder that holds them all
    circumstances: dict[str, str]  # for the logbook
    setting: Setting = msgspec.field(default_factory=Setting)
    stays: bool = False  # the process may serve further tasks, and so looks for traces


class TaskReport(Struct):
    index: int
    outcome: Literal["done", "skipped", "failed"]
    seconds: float = 0
    began: float = 0  # by the clock
    watched_seconds: float = 0
    value: Value | None = None
    effects: Effects | None = None
    graph: Graph | None = None
    skip_reason: str = ""
    failure: Failure | None = None
    observation: Observation | None = None
    metrics: list[MetricPoint] = []
    noted: list[tuple[str, str]] = []  # reads of the context
    output_dir: str = ""
    used_checkpoint: bool = False
    earlier: Attempt | None = None  # the host adds the attempts that it has gone on from
    outputs: list[StoredFile] = []  # the host adds what a failed task has left in `output_dir`
    contains_root: bool = False
    sources: dict[str, str] = {}  # digests of the project files that its process read for itself
    drifted: list[str] = []  # parts of its code that aren't what the key says
    debugged: bool = False
    last: bool = True  # the process ends; else it goes on to the next task, or awaits a batch

    @property
    def was_brief(self) -> bool:
        """And read nothing undeclared, so that a process of its own was mostly overhead."""
        shareable = self.observation is not None and self.observation.shareable
        return shareable and self.graph is None and self.seconds < _BRIEF_SECONDS


class Started(Struct):
    """The process is ready, and the first task's time starts."""


class Debugging(Struct):
    """A debugger has taken the terminal."""


class Fetch(Struct):
    """A request for an argument's data by its place, or for other remote data by its URL."""

    task: int
    place: str = ""
    url: str = ""
    is_folder: bool = False
    source: str = ""  # a folder whose files go to the URL instead


class Metrics(Struct):
    """A request for the metrics of the steps upstream. Few want them, and a long chain has many."""


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def read_frame(descriptor: int) -> Any:
    """The one message that the other side sends, or None if it hangs up instead."""
    buffer = bytearray()
    with suppress(ConnectionError):
        while block := os.read(descriptor, 1 << 16):
            buffer += block
            for message in take_frames(buffer):
                return message
    return None


def take_frames(buffer: bytearray) -> Iterator[object]:
    """Remove each whole message from the start of the buffer."""
    while len(buffer) >= _LENGTH_BYTES:
        end = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES], "little")
        if len(buffer) < end:
            return
        message = pickle.loads(buffer[_LENGTH_BYTES:end])
        del buffer[:end]
        yield message
