"""Runs: for each, `run.json` and an append-only journal of its steps."""

import re
import threading
import time
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from stepwell.filesystems.folder import FolderVolume
from stepwell.filesystems.volume import Volume
from stepwell.model.errors import DamagedError, StorageError, UsageError
from stepwell.model.records import RunRecord, StepRecord
from stepwell.store.liveness import HEARTBEAT_SECONDS, SILENT_SECONDS, is_alive
from stepwell.store.sealing import seal, unseal
from stepwell.store.series import load_points, without_points
from stepwell.store.turns import claim_key, claim_turn, last_turn
from stepwell.store.values import Values

if TYPE_CHECKING:
    from stepwell.store.platform_runs import TaskJournal

_FLUSH_SECONDS = 1
_PAGE = 50
_CANCEL = "cancel"


class TakenOverError(StorageError):
    """Another driver has the run, so this one may write no more of it."""


def run_id_of(folder: str) -> str:
    return folder.rpartition("/")[2].partition("-")[2]


def _stamp(moment: float) -> str:
    return time.strftime("%Y%m%dT%H%M%S", time.gmtime(moment))


def read_segment(data: bytes) -> tuple[list[StepRecord], bool]:
    """Its good lines, and whether any is damaged. A torn end is what a killed driver leaves."""
    lines = [unseal(line + b"\n", StepRecord) for line in data.split(b"\n")[:-1]]
    return [step for step in lines if step], None in lines


def _last_of_each(segments: list[bytes]) -> dict[str, StepRecord]:
    return {step.id: step for segment in segments for step in read_segment(segment)[0]}


class Journal:
    """Writes one run. A bucket can't append, so there the journal is a series of segments."""

    def __init__(self, volume: Volume, folder: str, run: RunRecord, turn: int = 0) -> None:
        self._volume = volume
        self._next_claim = claim_key(folder, turn + 1)
        self._turn_checked = time.time()
        self._folder = folder
        self.run = run
        self._lines: list[bytes] = []
        # A resumed run starts a new segment, as the last one may end in a torn line.
        names = volume.children(folder)
        numbers = (re.match(r"steps-(\d+)", name) for name in names)
        self._segment = max((int(each[1]) + 1 for each in numbers if each), default=0)
        self._begin(was_cancelled=_CANCEL in names)
        self.on_cancel: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._write_run()
        self._keeper = threading.Thread(target=self._keep_alive, name="stepwell-journal")
        self._keeper.daemon = True
        self._keeper.start()

    def require_turn(self) -> None:
        """A driver that was suspended may wake to find that another has resumed its run."""
        if abs((now := time.time()) - self._turn_checked) > HEARTBEAT_SECONDS:
            if self._volume.get(self._next_claim) is not None:
                raise TakenOverError(
                    f"run {self.run.id} was taken over while this driver was silent",
                    f"See how it went on: stepwell show {self.run.id}",
                )
            self._turn_checked = now

    def append(self, step: StepRecord) -> None:
        self.require_turn()
        line = seal(without_points(step))
        if isinstance(self._volume, FolderVolume):
            self._volume.append(self._segment_key(), line)
        else:
            with self._lock:
                self._lines.append(line)

    def flush(self) -> None:
        self.require_turn()
        with self._lock:
            if self._lines:
                self._volume.put(self._segment_key(), b"".join(self._lines))
                self._lines = []
                self._segment += 1

    def close(self) -> None:
        self._closed.set()
        self._keeper.join()
        if self.run.status != "succeeded":
            self._turn_checked = 0  # a heartbeat may have told of the end, which invites a resume
        self.flush()
        self._write_run()

    def _begin(self, was_cancelled: bool) -> None:
        if was_cancelled:
            self._volume.delete(f"{self._folder}/{_CANCEL}")

    def _segment_key(self) -> str:
        return f"{self._folder}/steps-{self._segment:06}.jsonl"

    def _write_run(self) -> None:
        self.run.heartbeat = time.time()
        self._volume.put(f"{self._folder}/run.json", seal(self.run))

    def _is_asked_to_cancel(self) -> bool:
        return self._volume.get(f"{self._folder}/{_CANCEL}") is not None

    def _keep_alive(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            try:
                self.flush()
                if abs(time.time() - self.run.heartbeat) > HEARTBEAT_SECONDS:
                    self._write_run()
                must_end = self.on_cancel is not None and self._is_asked_to_cancel()
            except StorageError as error:
                # The lines stay queued, and `close` reports a fault that lasts.
                must_end = isinstance(error, TakenOverError)
            if must_end and self.on_cancel:
                cancel, self.on_cancel = self.on_cancel, None
                cancel()


class Journals:
    def __init__(self, volume: Volume, prefix: str, values: Values) -> None:
        self._volume = volume
        self._values = values
        self._prefix = prefix

    def begin(self, run: RunRecord, turn: int = 0) -> Journal:
        return Journal(self._volume, self._folder(run), run, turn)

    def take_over(self, run: RunRecord) -> int:
        """Become the only driver of a run that has none. Gives the turn for `begin`."""
        folder = self._folder(run)
        last = last_turn(self._volume.children(folder))
        if (now := self.reread(run)).status == "succeeded" != run.status:
            raise UsageError(
                f"run {run.id} has succeeded meanwhile", f"See it: stepwell show {run.id}"
            )
        return claim_turn(self._volume, folder, last, now)

    def join(self, run: RunRecord, steps: Sequence[StepRecord], task: str) -> "TaskJournal":
        """The first task of an exported run to come gives it its record and its waiting steps."""
        from stepwell.store.platform_runs import TaskJournal

        first = unseal(self._volume.create(self._start(run.id), seal(run)), RunRecord)
        if first is None:
            raise DamagedError(
                f"{self._volume.url(self._start(run.id))} is damaged", "Start another run."
            )
        if first.export != run.export:
            raise UsageError(
                f"run {run.id} belongs to another export, or has other parameters",
                "An exported pipeline needs a run of its own, and can't be a part of another.",
            )
        folder = self._folder(first)
        self._volume.create(f"{folder}/steps-{0:06}.jsonl", b"".join(map(seal, steps)))
        journal = TaskJournal(self._volume, folder, first, task)
        # Also if the run had ended, as the platform is then retrying it.
        self._volume.put(f"{folder}/run.json", seal(first))
        return journal

    def has_succeeded(self, run: RunRecord) -> bool:
        """Whether this exported run has, so that a task which comes again must leave it alone."""
        if (first := self.joined(run.id)) is None or first.export != run.export:
            return False
        now = unseal(self._volume.get(f"{self._folder(first)}/run.json"), RunRecord)
        return now is not None and now.status == "succeeded"

    def joined(self, run_id: str) -> RunRecord | None:
        """An exported run as it began."""
        return unseal(self._volume.get(self._start(run_id)), RunRecord)

    def forget(self, run: RunRecord) -> None:
        if run.platform:
            self._volume.delete(self._start(run.id))

    def ask_to_cancel(self, run: RunRecord) -> None:
        self._volume.put(f"{self._folder(run)}/{_CANCEL}", b"")

    def names(self) -> list[str]:
        """One for each run, oldest first. One that is dated in the future counts as old."""
        names = self._volume.children(self._prefix)
        future = bisect(names, _stamp(time.time() + SILENT_SECONDS))
        return names[future:] + names[:future]

    def named(self, names: Sequence[str]) -> list[RunRecord | None]:
        """None for a run whose record is missing or damaged."""
        runs: list[RunRecord | None] = []
        for data in self._volume.get_many([f"{self._prefix}/{name}/run.json" for name in names]):
            run = unseal(data, RunRecord)
            try:
                runs.append(run and self.with_true_status(run))
            except DamagedError:  # `gc` has just dropped it
                runs.append(None)
        return runs

    def newest_first(self) -> Iterator[RunRecord]:
        """Runs whose record is damaged are passed over."""
        names = self.names()[::-1]
        for start in range(0, len(names), _PAGE):
            yield from filter(None, self.named(names[start : start + _PAGE]))

    def find(self, wanted: str) -> RunRecord:
        """A run by its id, a unique prefix of that, or `latest`."""
        if wanted == "latest":
            if run := next((each for each in self.newest_first() if not each.parent), None):
                return run
            raise UsageError(
                f"there are no runs in {self._volume.url()}",
                "Start one with `stepwell run FILE`, or name another store with --store.",
            )
        names = [name for name in self.names() if run_id_of(name).startswith(wanted)]
        # A platform's ids differ in length, so one may start another.
        names = [name for name in names if run_id_of(name) == wanted] or names
        if not names or not wanted:
            raise UsageError(
                f"there is no run '{wanted}' in {self._volume.url()}", "`stepwell runs` lists them."
            )
        if len(names) > 1:
            raise UsageError(
                f"'{wanted}' starts {len(names)} runs: {', '.join(map(run_id_of, names[-8:]))}",
                "Give more of the id.",
            )
        return self.with_true_status(self._read(f"{self._prefix}/{names[0]}"))

    def amend(self, run: RunRecord, steps: Sequence[StepRecord]) -> None:
        """Add to the journal of a run whose driver has died. A later driver's lines come after."""
        folder = self._folder(run)
        if last := max(
            (n for n in self._volume.children(folder) if n.endswith(".jsonl")), default=""
        ):
            lines = b"".join(seal(without_points(step)) for step in steps)
            self._volume.create(f"{folder}/{last.removesuffix('.jsonl')}a.jsonl", lines)

    def reread(self, run: RunRecord) -> RunRecord:
        return self.with_true_status(self._read(self._folder(run)))

    def steps(self, run: RunRecord) -> list[StepRecord]:
        """Each step as it last was, in the graph's order. A torn line is passed over."""
        steps = _last_of_each(self._segments(run))
        load_points(steps.values(), self._values)
        if run.status != "running":
            for step in steps.values():
                if step.status in ("waiting", "running"):
                    step.status = "cancelled"
        return list(steps.values())

    def is_cut_short(self, run: RunRecord) -> bool:
        """Whether an ended run counted more steps than its journal has, beyond a torn last line."""
        if run.status in ("running", "interrupted") or run.failure:
            return False
        segments = self._segments(run)
        found: Counter[str] = Counter(step.status for step in _last_of_each(segments).values())
        ended = {name: n for name, n in run.counts.items() if name not in ("waiting", "running")}
        is_torn = bool(segments and segments[-1]) and not segments[-1].endswith(b"\n")
        return sum(max(0, n - found[name]) for name, n in ended.items()) > is_torn

    def _segments(self, run: RunRecord) -> list[bytes]:
        folder = self._folder(run)
        keys = [f"{folder}/{n}" for n in self._volume.children(folder) if n.endswith(".jsonl")]
        return [segment or b"" for segment in self._volume.get_many(keys)]

    def _read(self, folder: str) -> RunRecord:
        if run := unseal(self._volume.get(f"{folder}/run.json"), RunRecord):
            return run
        raise DamagedError(
            f"{self._volume.url(folder)}/run.json is missing or damaged",
            "Other runs and all stored results are unaffected.",
        )

    def with_true_status(self, run: RunRecord) -> RunRecord:
        if run.status == "running" and run.platform:
            return self._as_its_tasks_tell(run)
        if run.status == "running" and not is_alive(run):
            # It may have ended in the moment since it was read.
            run = self._read(self._folder(run))
            if run.status == "running":
                run.status = "interrupted"
        return run

    def _as_its_tasks_tell(self, run: RunRecord) -> RunRecord:
        from stepwell.store.platform_runs import read_tasks, status_so_far

        folder = self._folder(run)
        names = self._volume.children(folder)
        tasks = read_tasks(self._volume, folder, names)
        # A task ends the run before it says that it has ended itself.
        if (run := self._read(folder)).status != "running":
            return run
        run.heartbeat = max([run.heartbeat, *(task.heartbeat for task in tasks)])
        run.status = status_so_far(tasks, run.heartbeat, _CANCEL in names)
        if run.status in ("failed", "cancelled"):
            run.finished = run.heartbeat
            run.counts = dict(Counter(step.status for step in self.steps(run)))
        return run

    def _start(self, run_id: str) -> str:
        return f"{self._prefix.rpartition('/')[0]}/starts/{run_id}"

    def _folder(self, run: RunRecord) -> str:
        """Names sort by time, so the newest runs are found without reading the others."""
        seconds, microseconds = divmod(round(run.started * 1e6), 1_000_000)
        return f"{self._prefix}/{_stamp(seconds)}.{microseconds:06}Z-{run.id}"
