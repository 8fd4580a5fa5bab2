"""A gang is the nodes of one job, which run each task together and give it one result.

The first node speaks for all. The others send it their output, their reads and their files.
"""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stepwell.backends.protocol import UPLOAD_SECONDS
from stepwell.execute.messages import NODE_FILES, TaskReport
from stepwell.execute.remains import stored_files
from stepwell.filesystems.paths import inside
from stepwell.jobs.mailbox import JobUpdate
from stepwell.jobs.nodes import INTERRUPTION, Interrupted, Nodes, pauses
from stepwell.model import serial
from stepwell.model.attempts import Attempt
from stepwell.model.errors import StorageError
from stepwell.model.reads import Read, Traffic, Uncheckable
from stepwell.model.records import Reason, Result, StoredFile
from stepwell.model.tasks import TaskOutcome
from stepwell.observe import network
from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.paths import look
from stepwell.reuse.current import CurrentState
from stepwell.reuse.decision import ReuseDecider
from stepwell.reuse.kinds import (
    ContextFact,
    FileContent,
    ListingKind,
    PathKind,
    PathType,
    kind_named,
)
from stepwell.reuse.tasks import Task
from stepwell.reuse.written import bring_back

_COPIES = "copies.json"  # This says which files of a node's checkpoint came from other nodes.


class _Checkpoint(Struct):
    goes_on: bool
    files: list[StoredFile]
    traffic: Traffic | None


class _Part(Struct):
    """What a task has done on a further node."""

    result: Result
    changed: dict[str, list[str]]  # Each of these inputs had these states when it was opened.
    traffic: Traffic
    log: bytes


class _Ending(Struct):
    """How a task has ended on a node. Its checkpoint is saved by then."""

    outcome: TaskOutcome
    terminated: bool
    moment: float


class Gang:
    """This is the `Peers` of a node's monitor, and sees each task to one end on all nodes."""

    def __init__(
        self,
        nodes: Nodes,
        current: CurrentState,
        import_reads: Sequence[tuple[str, str]],
        is_copy: bool,
    ) -> None:
        self._nodes, self._current, self._store = nodes, current, current.store
        self._import_reads, self._is_copy = import_reads, is_copy
        self._parts: list[_Part] = []
        self._relayed = dict.fromkeys(nodes.others, 0)
        self._relaying = threading.Lock()
        self._task: Task
        self._is_over = False  # The task can no longer succeed.
        self.is_terminated = False  # This node's job is ending.

    @contextmanager
    def running(
        self, task: Task, abort: Callable[[], None], show: Callable[[int, bytes], None]
    ) -> Iterator[None]:
        """While a task runs here, pass on the others' output, and abort it if one has failed."""
        self._task, self._show, self._is_over, done = task, show, False, threading.Event()

        def watch() -> None:
            for _ in pauses():
                with suppress(StorageError):
                    if done.is_set():
                        return
                    if self._has_failed_elsewhere():
                        self._is_over = True
                        abort()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def agree_on_reuse(
        self, decider: ReuseDecider, tasks: Sequence[Task], pages: Sequence[Any]
    ) -> tuple[list[TaskOutcome], dict[int, tuple[Task, list[Reason]]]]:
        """Give the first node's hits that hold on all nodes, and the other tasks with reasons."""
        nodes, by_index = self._nodes, {task.index: task for task in tasks}
        own = [outcome for page in pages for _, outcome in page.hits]
        found = nodes.exchange("hits", own, list[TaskOutcome], self._stops)[0]
        results = ((e.index, e.result) for e in found if nodes.rank and e.result)
        outdated = [n for n, result in results if decider.is_outdated(result, by_index[n])]
        refused = set().union(*nodes.exchange("outdated", outdated, list[int], self._stops))
        kept = [each for each in found if each.index not in refused]
        reasons = {task.index: each for page in pages for task, each in page.misses}
        other = [Reason(FileContent.name, "what another node had read", "changed")]
        left = sorted(by_index.keys() - {each.index for each in kept})
        return [] if nodes.rank else kept, {n: (by_index[n], reasons.get(n, other)) for n in left}

    def conclude(
        self, outcome: TaskOutcome, moment: float, grace: float
    ) -> tuple[TaskOutcome, bool]:
        """Give a task's outcome on all nodes, and tell whether one of them has been taken away."""
        nodes, own = self._nodes, _Ending(outcome, self.is_terminated, moment)
        if nodes.rank:
            nodes.post(self._name("ending"), replace(own, outcome=replace(outcome, result=None)))
            return outcome, False
        nodes.post(self._name("verdict"), outcome.status == "done")
        deadline = time.monotonic() + grace + UPLOAD_SECONDS
        with suppress(Interrupted):
            nodes.wait(
                self._name("ending"), _Ending, nodes.others, lambda: time.monotonic() > deadline
            )
        self._relay()
        if outcome.result:
            return outcome, False
        found = [own, *nodes.look(self._name("ending"), _Ending, nodes.others)]
        endings = {rank: each for rank, each in enumerate(found) if each}
        outcome.log = b"".join(each.outcome.log for each in endings.values())
        # A node that loses its peer fails too, so the first failure is the cause.
        for rank in sorted(endings, key=lambda each: endings[each].moment):
            failure = endings[rank].outcome.failure
            if failure and INTERRUPTION not in failure.message:
                outcome.fail(replace(failure, message=f"on rank {rank}: {failure.message}"))
                break
        is_lost = len(endings) < nodes.count or any(each.terminated for each in endings.values())
        return outcome, is_lost or not outcome.failure

    def agree(self, folder: Path, earlier: Attempt | None) -> set[Uncheckable] | None:
        nodes, files, marker = self._nodes, folder / NODE_FILES, folder / _COPIES
        copies = serial.loads_or_none(_content(marker), dict[str, str]) or {}
        saved = stored_files(self._store, files) if earlier else []
        own = [file for file in saved if copies.get(file.path) != file.digest]
        told = _Checkpoint(earlier is not None, own, earlier.traffic if earlier else None)
        found = nodes.exchange(self._name("checkpoint"), told, _Checkpoint, self._stops)
        # What a node has read is known only from its checkpoint, so each must have one.
        theirs = {file.path: file for each in reversed(found) for file in each.files}
        if not (theirs and all(each.goes_on for each in found)):
            return None
        for file in set(saved) - set(own):  # Its owner may have replaced or removed it since.
            (files / file.path).unlink()
        copies = {path: theirs[path].digest for path in theirs.keys() - {e.path for e in own}}
        for path in copies:
            self._store.materialise(theirs[path].as_value(), inside(files, path))
        marker.write_bytes(serial.dumps(copies))
        return network.doubts([each.traffic for each in found if each.traffic])

    def gather(self, report: TaskReport, own: Collection[str]) -> None:
        nodes, self._parts = self._nodes, []
        if nodes.rank or report.outcome.status != "done":
            return
        self._parts = nodes.wait(self._name("part"), _Part, nodes.others, self._stops)
        for result in (each.result for each in self._parts):
            for file in result.outputs if report.output_dir else ():
                if not os.path.lexists(path := inside(Path(report.output_dir), file.path)):
                    self._store.materialise(file.as_value(), path)
            made = [e for e in result.written if e.digest and not e.appended and e.path not in own]
            bring_back(made if self._is_copy else [], self._current.root, self._store, "ran")

    def agrees_on(self, path: str) -> bool:
        written = (e for part in self._parts for e in part.result.written if e.path == path)
        with suppress(OSError):
            return {e.digest for e in written} == {
                self._store.digests.digest(self._current.root / path)
            }
        return False

    def barrier(self, name: str) -> None:
        self._nodes.exchange(self._name(f"barrier-{name}"), True, bool, self._stops)

    def join(self, report: TaskReport, result: Result, changed: list[str]) -> list[str]:
        nodes, seen = self._nodes, report.observation
        traffic = replace(seen.traffic if seen and seen.traffic else Traffic())
        traffic.addresses = network.own_addresses()
        changed, locate = [*changed, *report.drifted], self._current.machine.scope.locate
        opened = [
            (path, repr(state))
            for op, path, state in (seen.events if seen else ())
            if op == Op.READ
        ]
        states = {
            name: [state for path, state in opened if path == locate(name)] for name in changed
        }
        if nodes.rank:
            # The key has the globals of the first node, and another's may come from other files.
            files = (e for e in self._import_reads if isinstance(kind_named(e[0]), PathKind))
            result.reads += (self._current.read(*each, self._task) for each in files)
            nodes.post(self._name("part"), _Part(result, states, traffic, report.outcome.log))
            if nodes.wait(self._name("verdict"), bool, [0], self._stops) != [True]:
                raise Interrupted(INTERRUPTION)
        elif report.outcome.status == "done":
            parts = self._parts
            changed = self._merge([_Part(result, states, traffic, report.outcome.log), *parts])
            report.outcome.log += b"".join(each.log for each in parts)
            report.outcome.cpu_seconds = result.cpu_seconds
            report.outcome.peak_bytes = result.peak_bytes
        return changed

    def _merge(self, parts: list[_Part]) -> list[str]:
        """Make the first part's result that of all. Of two files with one name, the first stays."""
        results = [each.result for each in parts]
        whole, log = results[0], b"".join(each.log for each in parts)
        whole.log = self._store.values.of_bytes(log) if log else None
        whole.cpu_seconds = sum(each.cpu_seconds for each in results)
        whole.peak_bytes = max(each.peak_bytes for each in results)
        outputs = {file.path: file for each in reversed(results) for file in each.outputs}
        whole.outputs = [outputs[path] for path in sorted(outputs)]
        made = {file.path for file in whole.written}
        for each in results[1:]:
            whole.written += (
                file for file in each.written if file.appended or file.path not in made
            )
            made.update(file.path for file in each.written)
        # Where nodes share a folder, one may have read a file just as another has left it.
        locate, changed = (
            self._current.machine.scope.locate,
            [e for p in parts for e in p.changed.items()],
        )
        own = made.intersection(name for name, _ in changed)
        own -= {name for name, states in changed if {*states} - {repr(look(locate(name)))}}
        reads = {read for each in results for read in each.reads if read.subject not in own}
        count = self._current.read(ContextFact.name, "num_nodes", self._task)
        whole.reads = sorted({*_agreed(reads, made), count})
        known = {e for part in parts for e in network.doubts([part.traffic])}
        others = {e for each in results for e in each.uncheckable if e not in known}
        joint = network.doubts([each.traffic for each in parts])
        whole.uncheckable = sorted(joint | others)
        return [name for each in parts for name in each.changed if name not in own]

    def _has_failed_elsewhere(self) -> bool:
        nodes = self._nodes
        if nodes.rank:
            return nodes.look(self._name("verdict"), bool, [0]) == [False]
        self._relay()
        endings = nodes.look(self._name("ending"), _Ending, nodes.others)
        return any(each and each.outcome.status != "done" for each in endings)

    def _relay(self) -> None:
        with self._relaying:
            for rank in self._relayed:
                while update := self._nodes.look(f"{self._relayed[rank]}", JobUpdate, [rank])[0]:
                    self._relayed[rank] += 1
                    for index, text in update.output:
                        self._show(index, text)

    def _stops(self) -> bool:
        return self._is_over or self.is_terminated

    def _name(self, what: str) -> str:
        return f"task-{self._task.index}-{what}"


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _agreed(reads: set[Read], made: set[str]) -> set[Read]:
    """Drop the looks at the task's own files in which its nodes differ by their timing."""
    folders = {str(each) for path in made for each in Path(path).parents}
    states: dict[tuple[str, str], set[Read]] = {}
    for read in reads:
        states.setdefault((read.kind, read.subject), set()).add(read)

    def is_own(name: str, subject: str) -> bool:
        kind = kind_named(name)
        if isinstance(kind, ListingKind):
            return kind.split(subject)[0] in made
        return name == PathType.name and (subject in made or subject in folders)

    return {e for key, each in states.items() if len(each) == 1 or not is_own(*key) for e in each}
