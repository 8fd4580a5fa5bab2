"""What steps leave beside their results: checkpoints, and the working folders of killed runs."""

import time
from collections.abc import Iterator, Sequence

from stepwell.store.journals import run_id_of
from stepwell.store.liveness import has_ended
from stepwell.store.store import INTERNAL, Store
from stepwell.store.upkeep.census import RunEntry
from stepwell.store.upkeep.leftovers import ABANDONED_SECONDS
from stepwell.store.upkeep.retention import Remains, ended
from stepwell.store.upkeep.space import Space, changed_at, total

LOCAL = f"{INTERNAL}/local"
_UNHEARD_SECONDS = 600  # for which a run may have written after its last heartbeat


def checkpoints(store: Store, space: Space, runs: Sequence[RunEntry]) -> Iterator[Remains]:
    """They lie under the id of the run that began them, and a later run may have gone on there."""
    by_id = {run_id_of(run.folder): run for run in runs}
    area = f"{LOCAL if store.folder else INTERNAL}/checkpoints"
    for name in store.volume.children(area):
        if files := space.files([key := f"{area}/{name}"]):
            owners = [by_id[name]] if name in by_id else []
            if not store.folder:  # without times, any later run that didn't finish may be the one
                owners += [run for run in runs if _may_have_gone_on(run, by_id.get(name))]
            moment = max([*(file.changed for file in files), *map(ended, owners)])
            yield Remains("checkpoint", key, total(files), moment, owners)


def _may_have_gone_on(run: RunEntry, first: RunEntry | None) -> bool:
    if run.record is None or run.record.status == "succeeded":
        return False
    if first is None or first.record is None:
        return True
    return run.folder > first.folder and run.record.pipeline == first.record.pipeline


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
            yield Remains("leftover", key, total(files), moment, owners, is_idle and not owners)


def _was_interrupted_at(run: RunEntry, moment: float) -> bool:
    if run.record is None or run.record.status != "interrupted":
        return False
    return run.record.started - _UNHEARD_SECONDS <= moment <= ended(run) + _UNHEARD_SECONDS
