"""The nodes of a run, which grow as dynamic pipelines are expanded."""

from collections.abc import Iterator
from typing import NamedTuple

from stepwell.model.errors import UsageError
from stepwell.model.graph import Graph, Node, references
from stepwell.model.names import StepIds
from stepwell.model.values import REFERENCE, Value

MAX_NESTING = 1000


class _Scope(NamedTuple):
    prefix: str
    depth: int


class Wiring:
    def __init__(self, graph: Graph) -> None:
        self.nodes: dict[str, Node] = {}
        self.expansions: dict[str, Graph] = {}  # of the dynamic pipelines that were expanded
        self.results: dict[str, Value] = {}  # of the same
        self._ids = StepIds()
        self._scopes: dict[str, _Scope] = {}
        self._upstream: dict[str, list[str]] = {}
        self._own_needs: dict[str, list[str]] = {}  # finding them walks all of a map's items
        self.parents: dict[str, Node] = {}  # of the nodes that dynamic pipelines made
        self._ids.reserve(node.id for node in graph.nodes)
        self._add(graph, _Scope("", 0), [])

    def expand(self, parent: Node, graph: Graph) -> None:
        """Give the nodes that a dynamic pipeline made their ids in the run."""
        scope = self._scopes[parent.id]
        if scope.depth > MAX_NESTING:
            raise UsageError(
                f"'{parent.name}' is nested more than {MAX_NESTING:,} deep",
                "See that it stops calling itself.",
                parent.where,
            )
        ids = {node.id: self._ids.next(scope.prefix + node.name) for node in graph.nodes}
        values = [graph.result, *(v for node in graph.nodes for v in node.arguments.values())]
        for part in (part for value in values for part in value.walk()):
            if part.codec == REFERENCE:
                part.location = ids[part.location]
        for node in graph.nodes:
            node.id, node.after = ids[node.id], [ids[name] for name in node.after]
            self.parents[node.id] = parent
        self._add(graph, scope, self._upstream[parent.id])
        self._upstream[parent.id] += [node.id for node in graph.nodes if not node.on_exit]
        self.expansions[parent.id], self.results[parent.id] = graph, graph.result

    def needs_of(self, node: Node) -> list[str]:
        """The nodes of its own pipeline's body that it waits for."""
        return self._own_needs[node.id]

    def upstream(self, node: Node) -> Iterator[Node]:
        """Every step that has to end before this one starts."""
        pending = list(self.nodes if node.on_exit else self._upstream[node.id])
        seen = set(pending)
        while pending:
            found = self.nodes.get(pending.pop())
            if found is None or found.on_exit:
                continue
            if found.is_step:
                yield found
            fresh = [name for name in self._upstream[found.id] if name not in seen]
            seen.update(fresh)
            pending += fresh

    def needed_steps(self, node: Node) -> list[str]:
        """The steps that it follows directly, through listings and dynamic pipelines."""
        pending = self._needs(node)[::-1]
        seen: dict[str, None] = {}
        while pending:
            if (name := pending.pop()) not in seen and name in self.nodes:
                seen[name] = None
                if not self.nodes[name].is_step:
                    made = references(self.results[name]) if name in self.results else []
                    pending += reversed(made or self._needs(self.nodes[name]))
        return [name for name in seen if self.nodes[name].is_step]

    def _needs(self, node: Node) -> list[str]:
        while not (needs := self._own_needs[node.id]) and node.id in self.parents:
            node = self.parents[node.id]
        return needs

    def _add(self, graph: Graph, scope: _Scope, inherited: list[str]) -> None:
        dynamic = [node for node in graph.nodes if node.kind == "dynamic"]
        for node in graph.nodes:
            self.nodes[node.id] = node
            needs = self._own_needs[node.id] = node.needs()
            self._upstream[node.id] = list(dict.fromkeys([*inherited, *needs]))
        for node in dynamic:
            # Siblings expand in any order, so ids are stable only if each has its own series.
            prefix = scope.prefix if len(dynamic) == 1 else f"{node.id}."
            self._scopes[node.id] = _Scope(prefix, scope.depth + 1)
