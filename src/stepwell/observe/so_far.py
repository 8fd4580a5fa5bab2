"""What a task had read by the time it last saved its work, from its journal alone."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from stepwell.observe.filtering import EventFilter
from stepwell.observe.hooks.journal import Event, Op
from stepwell.observe.hooks.paths import look
from stepwell.observe.observation import Observation
from stepwell.observe.scope import PathScope, prefixes
from stepwell.observe.variables import value_of
from stepwell.observe.watch import portable_import

_TICK_SECONDS = 0.02  # a file's times lag behind the clock by up to this much
_OPENINGS = (Op.CREATE, Op.UPDATE, Op.APPEND)
_WRITES = frozenset(
    {Op.CREATE, Op.APPEND, Op.REMOVE, Op.MKDIR, Op.SYMLINK, Op.ARRIVE, Op.TEMPORARY}
)


def observed(
    events: Iterable[Event], scope: PathScope, declared: Sequence[str], environ: Mapping[str, str]
) -> Observation:
    sieve = EventFilter(scope, declared)
    sieve.take(events)
    return Observation(
        events=sieve.events,
        env={name: value_of(name, environ) for name in sorted(sieve.env)},
        reads=list(sieve.reads),
        uncheckable=sorted(sieve.uncheckable),
        search_path=os.get_exec_path(environ),
        libraries=sorted(sieve.libraries),
        imported=sorted(map(portable_import, sieve.imported)),
    )


def last_save(events: list[Event], folders: Sequence[Path], since: float) -> int:
    """Count the events that came before the folders' files were complete.

    No event marks the closing of a file. It was complete if a later event, such as its renaming,
    found it as it is now. If that can't be shown of each file written `since`, all events count.
    """
    inside, complete, end = prefixes(folders), set(), 0
    for position, (op, path, state) in enumerate(events):
        if path.startswith(inside):
            end = position + 1
            if isinstance(state, tuple) and op in _OPENINGS:
                complete.discard(state[1:3])
            elif isinstance(state, tuple):
                complete.add(state[1:3])
    files = (look(str(path)) for each in folders for path in each.rglob("*") if path.is_file())
    written = {state[1:3] for state in files if state and state[3] >= (since - _TICK_SECONDS) * 1e9}
    return end if written <= complete else len(events)


def without_reads_after(events: list[Event], end: int) -> list[Event]:
    """Later writes stay, as they tell the task's own files from its inputs."""
    return [*events[:end], *(event for event in events[end:] if event[0] in _WRITES)]
