"""Refuses a dynamic pipeline that sets something for the calls after it.

Its body runs in a process of its own, when those calls may have begun or ended already.
"""

from collections.abc import Iterator
from typing import Any

from stepwell.fingerprint.settings import option_parts
from stepwell.fingerprint.state.objects import Edit, Mark, content_of, edits_between, is_same
from stepwell.fingerprint.state.process import DATABASES, FOLDER, NAMED, VARIABLES, Settings
from stepwell.fingerprint.state.states import reached_by
from stepwell.model.errors import UsageError
from stepwell.model.graph import Graph, Node
from stepwell.runner.session import Session


def check_leftovers(session: Session, dynamic: Node, graph: Graph) -> None:
    """Call it with the graph that a dynamic pipeline's body has made."""
    later = list(_steps_after(session, dynamic)) if graph.left else []
    if not later:
        return
    from stepwell.fingerprint.state.changes import load_changes

    states = session.traced.program.states
    with states.entered(dynamic.callee) as start:
        edits, settings, losses = load_changes(graph.left, states.root)
        entries = [(holder, key, content_of(holder)) for holder, key, _ in (*edits, *losses)]
    for step in later:
        function = session.traced.program.function(step.callee)
        code = session.kit.book.of_task(function, (), step.callee)
        with states.entered(step.callee) as own:
            reached = reached_by(function, code.parts)
            # What the outer body has set anew in between is as the plain script has it.
            names = [
                reached.name_of(holder, key)
                for holder, key, before in entries
                if reached.covers(holder, key) and _is_as_before(Edit(holder, key, before))
            ]
        names += _settings_missed(settings, start.settings, own.settings, code.mentioned)
        if names:
            raise UsageError(
                f"'{dynamic.name}' changes {names[0]}, which the later call of '{step.name}' "
                "wouldn't see, as a dynamic pipeline's body runs in a process of its own",
                f"Return the value and pass it to '{step.name}', call that step inside "
                f"'{dynamic.name}', or undo the change before the body ends.",
                dynamic.where,
            )


def _steps_after(session: Session, node: Node) -> Iterator[Node]:
    """Yield the steps that the bodies around a node have called after it."""
    inner: Node | None = node
    while inner:
        parent = session.wiring.parents.get(inner.id)
        graph = session.wiring.expansions[parent.id] if parent else session.traced.graph
        position = [each.id for each in graph.nodes].index(inner.id)
        yield from (each for each in graph.nodes[position + 1 :] if each.is_step)
        inner = parent


def _is_as_before(entry: Edit) -> bool:
    holder, key, before = entry
    now: Any = content_of(holder)
    if key is Mark.WHOLE:
        return not edits_between(holder, before, now)
    return is_same(before.get(key, Mark.ABSENT), now.get(key, Mark.ABSENT))


def _settings_missed(
    left: Settings, start: Settings, own: Settings, mentioned: list[str]
) -> Iterator[str]:
    for group, values in left.items():
        for name in values:
            if group in NAMED or start.get(group, {}).get(name) != own.get(group, {}).get(name):
                continue
            if group == FOLDER:
                yield "the working folder"
            elif group == DATABASES:
                yield "an in-memory database"
            elif option_parts({group: {name: None}}):
                yield f"an option of {group}"
            elif group == VARIABLES and name.decode(errors="replace") in mentioned:
                yield f"the variable {name.decode(errors='replace')}"
