"""What running and planning share: from a node to its tasks, and the decision on each."""

from collections.abc import Callable
from functools import cache

from stepwell.config.layout import step_folder
from stepwell.config.routing import target_of
from stepwell.engine.outcomes import Outcomes
from stepwell.engine.resolving import Resolver
from stepwell.engine.traced import Traced
from stepwell.engine.wiring import Wiring
from stepwell.fingerprint.code.reader import CodeReader
from stepwell.model.graph import Node
from stepwell.model.metrics import step_metrics
from stepwell.model.names import new_run_id
from stepwell.model.secrecy import redact, secret_values
from stepwell.model.values import LIST, Value
from stepwell.observe.footprint import Surroundings
from stepwell.reuse.code import Code, CodeBook
from stepwell.reuse.decision import Judge
from stepwell.reuse.present import Present
from stepwell.reuse.tasks import Call, Keys, Task
from stepwell.store import trees
from stepwell.store.store import INTERNAL, Store


class Session:
    def __init__(
        self, traced: Traced, store: Store, warn: Callable[[str], None], *, dry: bool = False
    ) -> None:
        self.traced = traced
        self.store = store
        self.root = traced.program.root
        self.run_id = new_run_id()
        self.status = "running"
        secrets = secret_values()
        # As they are stored. Steps get them as they were given.
        self.labels = {key: redact(text, secrets) for key, text in traced.request.labels.items()}
        self.wiring = Wiring(traced.graph)
        self.outcomes: dict[str, Outcomes] = {}
        # The nodes whose results others may use. Listings and dynamic pipelines have just a value.
        self.usable: dict[str, Outcomes | Value] = {}
        surroundings = Surroundings(self.root, store.digests, store.conceal, store.own)
        reader = CodeReader(
            traced.project,
            conceal=store.conceal,
            import_reads=traced.program.import_reads,
            state=surroundings.state,
        )
        self.book = CodeBook(reader, traced.anonymous)
        self.keys = Keys(self.book, secrets, store.conceal)
        self.present = Present(self.root, store, surroundings, self.book)
        self.judge = Judge(store, self.present, self.keys, dry=dry)
        self.resolver = Resolver(store, self.root, traced.literals, self._output)
        self._warn = warn
        # Before any step can edit a source file or something that a global was read from.
        for node in traced.graph.nodes:
            if node.is_step:
                self.book.of_function(traced.program.function(node.callee))

    def target(self, node: Node) -> str:
        return target_of(node.options, self.traced.settings, node.where)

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
            files, prefix = self.resolver.listing(node.arguments)
            if not files:
                self._warn(f"{node.where}: sw.files found no match under the prefix '{prefix}'")
            self.usable[node.id] = trees.combined(LIST, files, str(self.root))
        elif node.id in self.wiring.results:
            self.usable[node.id] = self.resolver.resolve(self.wiring.results[node.id])
        return node.id in self.usable

    def tasks(self, node: Node) -> Outcomes:
        arguments = {name: self.resolver.resolve(each) for name, each in node.arguments.items()}
        items = arguments.pop(next(iter(arguments))) if node.kind == "map" else None
        call = self.call(node, arguments)
        if node.kind == "dynamic":
            tasks = [Task(call, 0, None, arguments, Code([]), "")]
        elif items is None:
            tasks = [self.keys.task(call)]
        else:
            tasks = [self.keys.task(call, *each) for each in enumerate(self.resolver.items(items))]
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
            names = sorted(each.id for each in self.wiring.upstream(node))
            return {
                name: step_metrics(self.outcomes[name].metrics) if name in self.outcomes else {}
                for name in names
            }

        return Call(
            node=node,
            function=self.traced.program.function(node.callee),
            fixed=arguments,
            facts=facts,
            labels=request.labels,
            metrics=metrics,
            folder=self.folder(node),
            forced="--no-cache" if request.no_cache else "--refresh" if refreshed else "",
        )

    def _output(self, node: str, view: str) -> Value | None:
        output = self.usable.get(node)
        return output.view(view) if isinstance(output, Outcomes) else output
