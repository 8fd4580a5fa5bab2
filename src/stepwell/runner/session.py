"""What running and planning share: from a node to its tasks, and the decision on each."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache

from stepwell.config.layout import step_folder
from stepwell.config.routing import target_of
from stepwell.jobs.targets import ComputeTarget
from stepwell.model.graph import Node
from stepwell.model.metrics import step_metrics
from stepwell.model.names import new_run_id
from stepwell.model.records import MetricPoint, RunStatus, StoredFile
from stepwell.model.secrecy import blank, secret_values
from stepwell.model.values import LIST, Value
from stepwell.reuse import written
from stepwell.reuse.code import Code
from stepwell.reuse.kit import Kit
from stepwell.reuse.tasks import Call, Task
from stepwell.runner.changes import Changes
from stepwell.runner.outcomes import Outcomes
from stepwell.runner.repeats import Repeats
from stepwell.runner.resolving import Resolver
from stepwell.runner.streams import Streams
from stepwell.runner.traced import TracedPipeline
from stepwell.runner.wiring import Wiring
from stepwell.store import trees
from stepwell.store.store import INTERNAL, Store


class Session:
    def __init__(
        self,
        traced: TracedPipeline,
        store: Store,
        warn: Callable[[str], None],
        *,
        dry: bool = False,
    ) -> None:
        self.traced = traced
        self.store = store
        self.root = traced.program.root
        self.resumed = traced.request.resumes is not None
        self.run_id = traced.request.resumes.id if traced.request.resumes else new_run_id()
        self.status: RunStatus = "running"
        self.nodes = traced.graph.nodes  # those that this process drives
        secrets = secret_values()
        # As they are stored. Steps get them as they were given.
        self.labels = {
            key: blank(text, secrets, key) for key, text in traced.request.labels.items()
        }
        self.wiring = Wiring(traced.graph)
        self.outcomes: dict[str, Outcomes] = {}
        # The nodes whose results others may use. Listings and dynamic pipelines have just a value.
        self.usable: dict[str, Outcomes | Value] = {}
        reads, states = traced.program.import_reads, traced.program.states
        self.kit = Kit(store, traced.project, reads, traced.anonymous, states, dry=dry)
        self.keys, self.judge, self.sites = self.kit.keys, self.kit.judge, traced.sites
        self.resolver = Resolver(store, self.root, traced.literals, self._output)
        self._warn = warn
        self.streams = Streams(self.wiring, self._used_generators)
        self._repeats = Repeats(store, self.keys)
        self._is_dynamic = any(node.kind == "dynamic" for node in traced.graph.nodes)
        # This reads the code before any step can edit a source file, or what a global came from.
        self._calls = Counter(self._code_of(node) for node in traced.graph.nodes if node.is_step)
        self.changes = Changes(traced, self.wiring, self.kit.book, warn)

    def start_over(self) -> None:
        """Like `resume`, it keeps what this run has finished."""
        self.resumed = True
        self.wiring = Wiring(self.traced.graph)
        self.streams = Streams(self.wiring, self._used_generators)
        self.changes = Changes(self.traced, self.wiring, self.kit.book, self._warn)
        self.outcomes.clear()
        self.usable.clear()
        self.store.objects.forget()

    def settle(self, status: RunStatus) -> None:
        """What the exit steps are told."""
        self.status = status

    def share(self, tasks: list[Task]) -> list[Task]:
        """Those of a step's tasks that this process sees to."""
        return tasks

    def bring_back(self, files: Sequence[StoredFile], origin: written.Origin) -> None:
        """A step wrote these into another copy of the project, or reused the result that did."""
        written.bring_back(files, self.root, self.store, origin)

    def target(self, node: Node) -> str:
        return target_of(node.options, self.traced.settings, node.where)

    def site(self, node: Node) -> ComputeTarget | None:
        """None for a dynamic pipeline, whose body is traced on the driver's machine."""
        if not node.is_step:
            return None
        return self.sites.for_step(self.target(node), self.traced.program.function(node.callee))

    def folder(self, node: Node) -> str:
        return step_folder(
            self.traced.settings.layout,
            INTERNAL,
            experiment=self.traced.experiment,
            run_id=self.run_id,
            step_id=node.id,
            step_name=node.name,
        )

    def settle_wiring(self, node: Node) -> bool:
        """Work out a listing, or an expanded pipeline's result. False if the node has tasks."""
        if node.kind == "files":
            self.usable[node.id] = self._listed(node)
        elif node.id in self.wiring.results:
            self.usable[node.id] = self.resolver.result(node.id, self.wiring.results[node.id])
        return node.id in self.usable

    def tasks(self, node: Node) -> Outcomes:
        self.changes.prepare(node)
        arguments, items = self.resolver.arguments(node)
        call = self.call(node, arguments)
        if site := self.site(node):
            self._place(call, site)
            states, is_job = self.traced.program.states, site.runs_jobs(call.function)
            call.vantage.env = {**call.vantage.env, **states.variables_of(node.callee, is_job)}
        if node.kind == "dynamic":
            tasks = [
                Task(call=call, index=0, item=None, arguments=arguments, code=Code([]), key="")
            ]
        elif items is None:
            tasks = [self.keys.task(call)]
        else:
            tasks = [self.keys.task(call, *each) for each in enumerate(items)]
        if items is None:
            tasks[0].stream = self.streams.of_step(node, arguments)
        else:
            streams = self.streams.of_items(node, arguments, [t.item for t in tasks if t.item])
            for task, stream in zip(tasks, streams, strict=True):
                task.stream = stream
        if node.is_step:
            has_rivals = self._is_dynamic or self._calls[self._code_of(node)] > 1
            self._repeats.tell_apart(tasks, has_rivals)
        self.outcomes[node.id] = Outcomes(tasks, items is not None, str(self.root))
        return self.outcomes[node.id]

    def call(self, node: Node, arguments: dict[str, Value]) -> Call:
        request = self.traced.request
        refreshed = [name for name in request.refresh if name in (node.id, node.name)]
        facts = {
            "run_id": self.run_id,
            "step_id": node.id,
            "step_name": node.name,
            "experiment": self.traced.experiment,
            "status": self.status,
        }

        @cache
        def metrics() -> dict[str, dict[str, object]]:
            found = self._upstream_metrics(node)
            return {name: step_metrics(found[name]) for name in sorted(found)}

        return Call(
            node=node,
            function=self.traced.program.function(node.callee),
            fixed=arguments,
            facts=facts,
            labels=request.labels,
            metrics=metrics,
            folder=self.folder(node),
            resumed=self.resumed,
            forced="--no-cache" if request.no_cache else "--refresh" if refreshed else "",
        )

    def _code_of(self, node: Node) -> str:
        function = self.traced.program.function(node.callee)
        return self.kit.book.of_task(function, (), node.callee).digest

    def _used_generators(self, node: str) -> Collection[str]:
        return self.outcomes[node].used_generators if node in self.outcomes else ()

    def _listed(self, node: Node) -> Value:
        files, prefix = self.resolver.listing(node.arguments)
        if not files:
            self._warn(f"{node.where}: the listing found no match under the prefix '{prefix}'")
        return trees.combined(LIST, files, str(self.root))

    def _place(self, call: Call, site: ComputeTarget) -> None:
        call.resources = site.target.resources()
        call.vantage = site.vantage(self.store, self.traced.program, call.function)

    def _upstream_metrics(self, node: Node) -> dict[str, dict[str, list[MetricPoint]]]:
        names = (each.id for each in self.wiring.upstream(node))
        return {n: self.outcomes[n].metrics if n in self.outcomes else {} for n in names}

    def _output(self, node: str, view: str) -> Value | None:
        output = self.usable.get(node)
        return output.view(view) if isinstance(output, Outcomes) else output
