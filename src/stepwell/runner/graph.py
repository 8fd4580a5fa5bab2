"""This is the graph of a run, which grows as dynamic pipelines expand, with its results so far."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from stepwell.model.errors import UsageError
from stepwell.model.graph import Graph, Node, references
from stepwell.model.names import StepIds
from stepwell.model.values import REFERENCE, Value
from stepwell.runner.results import NodeResults, NodeSummary, StepMetrics

MAX_NESTING = 1000


class _Namespace(NamedTuple):
    """It says how the nodes that a dynamic pipeline makes are named, and how deep they lie."""

    prefix: str
    depth: int


class RunGraph:
    """It knows every node of a run, what each needs, and what each has given.

    A run that starts over gets a new one. `elsewhere` has the nodes that have ended in other
    processes, as those of an exported pipeline do.
    """

    def __init__(self, traced: Graph, elsewhere: Mapping[str, NodeSummary]) -> None:
        self.traced = traced  # The pipeline's own body made this graph.
        self.elsewhere = elsewhere
        self.nodes: dict[str, Node] = {}
        self.expansions: dict[str, Graph] = {}  # Each expanded dynamic pipeline made one of these.
        self.parents: dict[str, Node] = {}  # By node, this dynamic pipeline made it.
        self.results: dict[str, NodeResults] = {}  # A node has these once its tasks are made.
        # Others may use these. Listings and dynamic pipelines have just a value.
        self.usable: dict[str, NodeResults | Value] = {}
        self._ids = StepIds()
        self._namespaces: dict[str, _Namespace] = {}
        self._upstream: dict[str, list[str]] = {}
        self._own_needs: dict[str, list[str]] = {}  # Finding them walks all of a map's items.
        self._ids.reserve(node.id for node in traced.nodes)
        self._add(traced, _Namespace("", 0), [])

    def expand(self, parent: Node, graph: Graph) -> None:
        """Add the nodes that a dynamic pipeline made, and give them their ids in the run."""
        namespace = self._namespaces[parent.id]
        if namespace.depth > MAX_NESTING:
            raise UsageError(
                f"'{parent.name}' is nested more than {MAX_NESTING:,} deep",
                "See that it stops calling itself.",
                parent.where,
            )
        ids = {node.id: self._ids.next(namespace.prefix + node.name) for node in graph.nodes}
        for reference in all_references(graph):
            reference.node = ids[reference.node]
        for node in graph.nodes:
            node.id, node.after = ids[node.id], [ids[name] for name in node.after]
            self.parents[node.id] = parent
        self._add(graph, namespace, self._upstream[parent.id])
        self._upstream[parent.id] += [node.id for node in graph.nodes if not node.on_exit]
        self.expansions[parent.id] = graph

    def within(self, node: Node) -> Iterator[Node]:
        """Yield a node and all that it has made, in the order in which the script calls them."""
        pending = [node]
        while pending:
            yield (node := pending.pop())
            if made := self.expansions.get(node.id):
                pending += reversed(made.nodes)

    def needs_of(self, node: Node) -> list[str]:
        """Give the nodes of its own pipeline's body that a node waits for."""
        return self._own_needs[node.id]

    def upstream(self, node: Node) -> Iterator[Node]:
        """Yield every node that has to end before this one starts."""
        pending = list(self.nodes if node.on_exit else self._upstream[node.id])
        seen = set(pending)
        while pending:
            found = self.nodes.get(pending.pop())
            if found is None or found.on_exit:
                continue
            yield found
            fresh = [name for name in self._upstream[found.id] if name not in seen]
            seen.update(fresh)
            pending += fresh

    def needed_steps(self, node: Node) -> list[str]:
        """Give the steps that a node follows directly, through listings and dynamic pipelines."""
        pending = self._needs(node)[::-1]
        seen: dict[str, None] = {}
        while pending:
            if (name := pending.pop()) not in seen and name in self.nodes:
                seen[name] = None
                if not self.nodes[name].is_step:
                    made = self.expansions.get(name)
                    returned = references(made.result) if made else []
                    pending += reversed(returned or self._needs(self.nodes[name]))
        return [name for name in seen if self.nodes[name].is_step]

    def upstream_metrics(self, node: Node) -> dict[str, StepMetrics]:
        found: dict[str, StepMetrics] = {}
        for each in self.upstream(node):
            if each.id in self.elsewhere:
                found |= self.elsewhere[each.id].metrics
            if each.is_step:
                results = self.results.get(each.id)
                found.setdefault(each.id, results.metrics if results else {})
        return found

    def used_generators(self, name: str) -> Collection[str]:
        """Name the random generators that a step which has ended drew from or copied."""
        ended = self.elsewhere.get(name) or self.results.get(name)
        return ended.used_generators if ended else ()

    def _needs(self, node: Node) -> list[str]:
        while not (needs := self._own_needs[node.id]) and node.id in self.parents:
            node = self.parents[node.id]
        return needs

    def _add(self, graph: Graph, namespace: _Namespace, inherited: list[str]) -> None:
        dynamic = [node for node in graph.nodes if node.kind == "dynamic"]
        for node in graph.nodes:
            self.nodes[node.id] = node
            needs = self._own_needs[node.id] = node.needs()
            self._upstream[node.id] = list(dict.fromkeys([*inherited, *needs]))
        for node in dynamic:
            # Siblings expand in any order, so ids are stable only if each has its own series.
            prefix = namespace.prefix if len(dynamic) == 1 else f"{node.id}."
            self._namespaces[node.id] = _Namespace(prefix, namespace.depth + 1)


def all_references(graph: Graph) -> Iterator[Value]:
    """Yield the references in a graph's result and in the arguments of its nodes."""
    values = [graph.result, *(each for node in graph.nodes for each in node.arguments.values())]
    return (part for value in values for part in value.walk() if part.codec == REFERENCE)
