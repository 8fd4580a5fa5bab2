"""What dead processes and dropped results leave behind. Call it only while no run is going on."""

import shutil
import time
from collections.abc import Iterable

from stepwell.model import serial
from stepwell.store.store import Store
from stepwell.store.upkeep.census import Census
from stepwell.store.upkeep.space import Space, changed_at

ABANDONED_SECONDS = 24 * 3600
# A machine's folders for buckets also serve runs on other stores, which `gc` can't see.
_ABANDONED_IN_CACHE_SECONDS = 60 * ABANDONED_SECONDS


def remove_leftovers(store: Store, space: Space, partial: Iterable[str]) -> None:
    census = Census(store)
    results = census.results()
    keys = {result.key for result in results}
    with_variants = {result.key for result in results if result.is_variant}
    shapes = (name for name in census.area("variants") if "/shapes/" in name)
    histories = {
        name: serial.loads_or_none(data, list[str]) or []
        for name, data in census.contents(list(census.area("history")))
    }
    unused = [
        *partial,
        *(name for name in shapes if name.split("/")[-3] not in with_variants),
        *(name for name, history in histories.items() if keys.isdisjoint(history)),
        *(key for key in census.area("objects-damaged") if _has_gone(store, key)),
    ]
    store.objects.each(store.volume.delete, [k for k in unused if not space.is_behind_link(k)])

    if store.folder is None:
        for folder in (*store.local.glob("scratch/*"), *store.local.glob("outputs/*")):
            if time.time() - changed_at(folder) > _ABANDONED_IN_CACHE_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


def _has_gone(store: Store, note: str) -> bool:
    """Whether the object that was noted as damaged has gone."""
    return store.volume.sizes([store.objects.key(note.rpartition("/")[2])]) == [None]
