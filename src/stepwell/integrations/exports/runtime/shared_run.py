"""The tasks of an exported run have no driver, so they keep the run's state in the store."""

from stepwell.integrations.exports.runtime.spec import exported_nodes
from stepwell.jobs.mailbox import Mailbox
from stepwell.jobs.submission import InputUploader
from stepwell.model.debug import debug
from stepwell.model.graph import Node, references
from stepwell.model.records import Failure, RunStatus, StepRecord, StepStatus
from stepwell.model.values import Value
from stepwell.reports.progress import Progress
from stepwell.reuse import written
from stepwell.runner.recorder import RunRecorder
from stepwell.runner.run import ending, store_result
from stepwell.runner.state import NodeSummary
from stepwell.runner.walk import GraphWalk
from stepwell.scheduler.messages import NodeFailed, Prepared, SchedulerEvent, Work
from stepwell.scheduler.nodes import inherited_status
from stepwell.scheduler.scheduler import walk
from stepwell.store.journals import TaskJournal
from stepwell.store.store import Store
from stepwell.store.trees import digest_of


def file_name(kind: str, *ids: object) -> str:
    """Name what one task leaves others. Ids may be long, or differ only in case."""
    return f"{kind}-{digest_of(*ids)[:16]}.json"


def task_mailbox(store: Store, journal: TaskJournal) -> Mailbox:
    """Give the mailbox of a run's tasks, which lies with its journal and goes when that does."""
    return Mailbox(store.volume, journal.key("").rstrip("/"))


class SharedRun:
    """It is one task's view of the whole run, made from the summaries that other tasks have left.

    Whichever task ends last ends the run, and speaks for the tasks that the platform left out.
    """

    def __init__(self, graph_walk: GraphWalk, journal: TaskJournal) -> None:
        self._walk, self._setup, self._journal = graph_walk, graph_walk.setup, journal
        self.nodes = exported_nodes(graph_walk.graph.traced)
        self.mailbox = task_mailbox(self._setup.store, journal)
        self.ended = graph_walk.elsewhere  # It also gets the listings that this task makes.
        self._recorders = RunRecorder(self._setup, journal, Progress(quiet=True))
        root = self._setup.current.root
        self._uploader = InputUploader(self._setup.current, lambda p: not p.is_relative_to(root))

    def catch_up(self) -> None:
        found = self.mailbox.get(NodeSummary, [file_name("ending", name) for name in self.nodes])
        summaries = {name: each for name, each in zip(self.nodes, found, strict=True) if each}
        self.ended.clear()
        self.ended.update(summaries)
        debug("other tasks have ended %s", {name: each.status for name, each in summaries.items()})

    def statuses(self) -> dict[str, StepStatus]:
        """Give each node's status. No task says that it is blocked, as it isn't started then."""
        own = {name: self.ended[name].status for name in self.nodes if name in self.ended}

        def visit(name: str) -> SchedulerEvent:
            blocks = inherited_status([own.get(name, "waiting")]) == "blocked"
            return NodeFailed(name) if blocks else Prepared(name, [])

        works = [Work(name, n.needs, on_exit=n.node.on_exit) for name, n in self.nodes.items()]
        walked = walk(works, visit)
        return {
            name: "blocked" if walked[name] == "blocked" else own.get(name, "waiting")
            for name in self.nodes
        }

    def status(self, *, with_exits: bool = True) -> RunStatus:
        """Say how the run ends if no more goes wrong."""
        names = (name for name, each in self.nodes.items() if with_exits or not each.node.on_exit)
        ended = {self.ended[name].status for name in names if name in self.ended}
        if self._journal.was_cancelled or "cancelled" in ended:
            return "cancelled"
        return "failed" if "failed" in ended else "succeeded"

    def steps(self) -> dict[str, StepRecord]:
        self._journal.flush()
        return {step.id: step for step in self._setup.store.journals.steps(self._journal.run)}

    def portable(self, value: Value) -> Value:
        """Make a value fit for other tasks, each of which has its own copy of the project."""
        values = self._setup.store.values
        values.adopt(value, self._setup.traced.literals)
        self._uploader.upload([value])
        return values.embeddable(self._uploader.portable(value))

    def bring_upstream_files(self, node: Node) -> None:
        """Repeat in this task's copy of the project what the nodes before one wrote in theirs."""
        upstream = {each.id for each in self._walk.graph.upstream(node)}
        for name, summary in self.ended.items():
            if name in upstream and summary.written:
                root, store = self._setup.current.root, self._setup.store
                written.bring_back(summary.written, root, store, "upstream")

    def make_listing(self, listing: Node, *, is_shared: bool = False) -> None:
        """Work out a listing, for other tasks too if it is shared, unless an input is missing."""
        statuses = self.statuses()
        if not inherited_status(statuses[name] for name in listing.needs()):
            self._walk.prepare(listing)
            portable = self.portable if is_shared else lambda value: value
            self.ended[listing.id] = self._walk.summary(listing, "ran", portable)
            del self._walk.graph.usable[listing.id]  # Its summary stands for it from now on.

    def give_up_on_the_rest(self, platform: str) -> None:
        """Fail the silent nodes. When an exit step starts, no other task will be heard of again."""
        steps, statuses, had_failed = self.steps(), self.statuses(), self.status() != "succeeded"
        for name, (node, _, _) in self.nodes.items():
            if node.on_exit or statuses[name] != "waiting":
                continue
            recorder = self._recorders.recorder(self._walk.graph, node)
            recorder.record = steps.get(name, recorder.record)
            began = recorder.record.status != "waiting"
            if had_failed and not began:
                continue  # It shows as cancelled.
            what = "ended before the step did" if began else "didn't start the step"
            failure = Failure("crash", f"its task {what}", hint=f"See its log on {platform}.")
            recorder.record.failure = recorder.record.failure or failure
            recorder.finish("failed")
            self.ended[name] = NodeSummary("failed")
            self.mailbox.put(file_name("ending", name), self.ended[name])
            statuses = self.statuses()

    def end_if_last(self) -> bool:
        """End the run unless a task is still to come, and tell whether it has ended.

        Each task writes before it reads, so of two that end together one sees both.
        """
        self.catch_up()
        statuses, steps, run = self.statuses(), self.steps(), self._journal.run
        for name, status in statuses.items():
            if name in steps and (steps[name].status, status) == ("waiting", "blocked"):
                self._recorders.recorder(self._walk.graph, self.nodes[name].node).finish(status)
            elif name in steps and (steps[name].status, status) == ("blocked", "waiting"):
                steps[name].status = status  # The platform has retried the task that failed.
                self._journal.append(steps[name])
        exits = [name for name, each in self.nodes.items() if each.node.on_exit]
        if waiting := [name for name in exits or statuses if statuses[name] == "waiting"]:
            debug("the run goes on, as it waits for the tasks of %s", ", ".join(waiting))
            return False
        with ending(run, lambda: self.steps().values()):
            run.status = self.status()
            if run.status == "succeeded":
                graph = self._walk.graph
                for node in (graph.nodes[name] for name in references(graph.traced.result)):
                    if node.kind == "files":
                        self.make_listing(node)
                store_result(self._setup, run, self.portable(self._walk.result()))
        self._journal.end_run()
        return True
