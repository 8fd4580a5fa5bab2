"""What steps leave beside their results: checkpoints, and the working folders of killed runs."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from stepwell.model.attempts import Attempt
from stepwell.store.journals import run_id_of
from stepwell.store.liveness import has_died, has_ended
from stepwell.store.store import INTERNAL, Store
from stepwell.store.upkeep.census import RunEntry
from stepwell.store.upkeep.leftovers import ABANDONED_SECONDS
from stepwell.store.upkeep.retention import Remains, ended
from stepwell.store.upkeep.space import Space, changed_at, total

LOCAL = f"{INTERNAL}/local"
_CHECKPOINTS, _LOCAL_CHECKPOINTS = f"{INTERNAL}/checkpoints", f"{LOCAL}/checkpoints"
_UNHEARD_SECONDS = 600  # for which a run may have written after its last heartbeat


def checkpoints(store: Store, space: Space, runs: Sequence[RunEntry]) -> Iterator[Remains]:
    """They lie under the id of the run that began them, and a later run may have gone on there."""
    by_id = {run_id_of(run.folder): run for run in runs}
    attempts: dict[str, list[Attempt]] = defaultdict(list)
    for name in store.checkpoints.names():
        if attempt := store.checkpoints.attempt(name):
            attempts[name.partition("/")[0]].append(attempt)
    areas = [_CHECKPOINTS, *([_LOCAL_CHECKPOINTS] if store.folder else [])]
    for first in sorted({name for area in areas for name in store.volume.children(area)}):
        keys = [f"{area}/{first}" for area in areas]
        if not any(map(space.is_behind_link, keys)) and (files := space.files(keys)):
            ids = {first, *(attempt.run_id for attempt in attempts[first])}
            owners = [by_id[each] for each in ids if each in by_id]
            moments = [*(f.changed for f in files), *(each.heartbeat for each in attempts[first])]
            moment = max([*moments, *map(ended, owners)])
            yield Remains("checkpoint", keys, total(files), moment, owners)


def working_folders(store: Store, space: Space, runs: Sequence[RunEntry]) -> Iterator[Remains]:
    """Leave out those of a live process. An interrupted run's may hold its steps' only output."""
    for area in ("scratch", "outputs") if store.folder else ():
        for name in store.volume.children(f"{LOCAL}/{area}"):
            key = f"{LOCAL}/{area}/{name}"
            made, is_dead = changed_at(store.volume.url(key)), has_ended(name)
            is_old = abs(time.time() - made) > ABANDONED_SECONDS
            is_idle = is_old if is_dead is None else is_dead
            if space.is_behind_link(key) or (area == "scratch" and not is_idle):
                continue
            files = space.files([key])
            owners = [run for run in runs if _was_interrupted_at(run, made)]
            moment = max([made, *(file.changed for file in files), *map(ended, owners)])
            yield Remains("leftover", [key], total(files), moment, owners, is_idle and not owners)


def _was_interrupted_at(run: RunEntry, moment: float) -> bool:
    if run.record is None or not has_died(run.record):
        return False
    return run.record.started - _UNHEARD_SECONDS <= moment <= ended(run) + _UNHEARD_SECONDS
