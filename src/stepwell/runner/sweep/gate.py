"""This is one run's side of a sweep: it asks the arbiter, and repeats the tasks that collide."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from msgspec.structs import replace

from stepwell.execute.executor import Batch, Deferred, Executor, Notice, Refused, TasksEnded
from stepwell.model.errors import StepwellError
from stepwell.model.graph import Node
from stepwell.model.records import StoredFile
from stepwell.model.tasks import TaskOutcome
from stepwell.reuse.tasks import Task
from stepwell.runner.gate import Gate, Tell
from stepwell.runner.recorder import failure_of
from stepwell.runner.state import missed_by
from stepwell.runner.sweep import arbiter
from stepwell.runner.sweep.own_files import OwnFiles
from stepwell.runner.walk import GraphWalk
from stepwell.scheduler.messages import BatchEnded, Cancel, Demand, Prepared
from stepwell.store.trees import digest_of


class SweepGate(Gate, Executor):
    """This lets a node or a batch through once the arbiter, at the channel's other end, has."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._retries: dict[str, Callable[[], None]] = {}  # These nodes wait for their lease.
        self._granted: dict[str, arbiter.Granted] = {}
        self._signatures: dict[str, str] = {}  # These nodes have their keys.
        self._queued: dict[int, Batch] = {}
        self._alone: set[int] = set()
        self._met: dict[tuple[str, str], int] = {}  # This batch first found a node's file foreign.

    def attach(self, walk: GraphWalk, executor: Executor, post: Tell) -> Executor:
        self._walk, self._executor, self._post = walk, executor, post
        self._files = OwnFiles(walk.setup.current.root, walk.setup.store)
        walk.decider.foreign_read = self._files.foreign_read
        threading.Thread(target=self._listen, name="stepwell-sweep", daemon=True).start()
        return self

    def admits(self, node: Node, retry: Callable[[], None]) -> bool:
        keys: frozenset[str] = frozenset()
        if granted := self._granted.pop(node.id, None):
            self._files.grown = set(granted.grown)
            if granted.has_lapsed:
                self._put_back(granted)
                self._walk.made_ahead.pop(node.id, None)
            if node.id in self._signatures or not node.is_step:
                return True
            made = self._walk.made_ahead[node.id] = self._walk.make_tasks(node)
            keys = frozenset(task.key for task in made.tasks)
            self._signatures[node.id] = digest_of(sorted(keys))
        else:
            self._signatures.pop(node.id, None)  # The run may have started over.
        self._retries[node.id] = retry
        writers = {name: self._signatures.get(name, "") for name in self._files.nodes()}
        signature = self._signatures.get(node.id, "")
        self._send(arbiter.Lease(node.id, self._files.digests(), writers, keys, signature))
        return False

    def prepared(self, node: Node) -> None:
        if results := self._walk.graph.results.get(node.id):
            for path in results.missed:
                self._files.add_absent(node.id, path)
            self._report(results.files)
            self._files.add(node.id, results.files)  # So far these are the files of its hits.
        self._send(arbiter.Prepared(node.id))

    def sift(self, event: TasksEnded, take: Callable[[TasksEnded], None]) -> None:
        kept = []
        for task, outcome in event.ended:
            node = task.call.node.id
            files = outcome.result.written if outcome.result else ()
            self._report(files, outcome.edited)
            if outcome.edited or self._files.has_database(files):
                self._send(arbiter.Edited(node))
            if path := self._collision(event.batch, node, outcome):
                self._send(arbiter.Collided(node))
                self._post(Notice(f"{node} has met another run in {path}, and is repeated in turn"))
            else:
                kept.append((task, outcome))
                for path in missed_by(outcome.result) if outcome.result else ():
                    self._files.add_absent(node, path)
                self._files.add(node, files, outcome.edited, outcome.copies)
        if kept:
            take(replace(event, ended=kept))

    def batch_ended(self, batch: int) -> None:
        self._alone.discard(batch)
        self._send(arbiter.Release(batch))

    def leave(self, node: Node) -> None:
        self._retries.pop(node.id, None)
        self._granted.pop(node.id, None)
        self._send(arbiter.Release(node.id, self._files.left_by(node.id)))

    # These methods make it the run's executor, around the real one.

    def prepare(self, prepared: Prepared, tasks: Sequence[Task], literals: Path) -> Prepared:
        return self._executor.prepare(prepared, tasks, literals)

    def submit(self, batches: Sequence[Batch]) -> None:
        node, setup = batches[0].call.node, self._walk.setup
        target = setup.placement.target(node)
        name, demand = (target.name, target.demand) if target else ("", Demand())
        limits = target.config.max_parallel if target else None, node.options.max_parallel
        for batch in batches:
            self._queued[batch.id] = batch
            self._send(arbiter.Slot(batch.id, node.id, name, demand, *limits))

    def abort(self, batch: int) -> None:
        if self._queued.pop(batch, None):
            self._post(BatchEnded(batch))
        else:
            self._executor.abort(batch)

    def finish(self, node: str) -> None:
        self._executor.finish(node)

    def close(self) -> list[str]:
        return self._executor.close()

    def _report(self, files: Collection[StoredFile], edited: Collection[str] = ()) -> None:
        if files or edited:
            anew = (each for each in files if not (each.appended or each.path in edited))
            made = {each.path: each.digest if each.wary else "" for each in anew}
            self._send(arbiter.Wrote(made, [e.path for e in files if e.appended], [*edited]))

    def _put_back(self, granted: arbiter.Granted) -> None:
        if aside := self._files.put_back(set(granted.foreign)):
            self._send(arbiter.Displaced(aside))

    def _collision(self, batch: int, node: str, outcome: TaskOutcome) -> str:
        """Name the file that a task is repeated for. Some are put back only once they are met."""
        path = self._files.foreign_read(outcome.result) if outcome.result else ""
        is_news = self._met.setdefault((node, path), batch) == batch
        if batch in self._alone:
            return path if is_news and path not in outcome.edited else ""
        return outcome.collision or path

    def _take(self, granted: arbiter.Granted) -> None:
        if isinstance(granted.name, str):
            if retry := self._retries.pop(granted.name, None):
                self._granted[granted.name] = granted
                retry()
        elif batch := self._queued.pop(granted.name, None):
            self._start(batch, granted)

    def _start(self, batch: Batch, granted: arbiter.Granted) -> None:
        try:
            if granted.is_alone:  # Its lease hasn't kept away the step that it has met.
                self._alone.add(batch.id)
                self._put_back(granted)
        except StepwellError as error:
            self._post(Refused(batch.call.node.id, failure_of(error, batch.call.node)))
            self._post(BatchEnded(batch.id))
        else:
            self._executor.submit([replace(batch, grant=granted.grant)])

    def _send(self, request: arbiter.Request) -> None:
        with suppress(OSError):  # The listener cancels the run.
            self._channel.send(request)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._post(Deferred(partial(self._take, self._channel.recv())))
        for _ in range(2):  # Without the arbiter, even exit steps would wait for ever.
            self._post(Cancel())
