"""This module tells the states of a target's libraries, without a job where it can."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import cache

from stepwell.filesystems.volume import Volume
from stepwell.fingerprint.distributions import InstalledLibraries, module_named
from stepwell.jobs.packages.records import FOLDER, Installed, Inventory, Lock
from stepwell.model import serial
from stepwell.model.reads import ABSENT, ELSEWHERE, Read
from stepwell.reuse.kinds import InstalledFile
from stepwell.reuse.tasks import PYTHON
from stepwell.store.trees import digest_of

ONLY_FOR_THE_DRIVER = ("click", "rich", "uv")
_INVENTORY = f"{FOLDER}/inventory"
_MOST_PINS = 2000
_writing = threading.Lock()


@cache
def kit_libraries() -> dict[str, str]:
    """Give the states of the libraries that a job's Stepwell needs, as the driver has them."""
    here = InstalledLibraries()
    names = sorted(here.required_by("stepwell", ONLY_FOR_THE_DRIVER))
    return {name: state for name in names if (state := here.state(name)) != ABSENT}


def take_inventory(lock: Lock, rest: str) -> Inventory:
    """In a job, describe its environment. The kit's libraries stand behind the others."""
    from importlib.metadata import distributions

    from packaging.utils import canonicalize_name

    inventory: Inventory = {rest: {}}
    for folder in reversed([each for each in sys.path if each.endswith("-packages")]):
        libraries, is_own = InstalledLibraries([folder]), folder.startswith(sys.prefix)
        for each in distributions(path=[folder]):
            name = canonicalize_name(each.name)
            tops = {file.parts[0].partition(".")[0] for file in each.files or ()}
            plugins = [(e.group, f"{e.name}={e.value}") for e in each.entry_points]
            found = Installed(
                libraries.state(name), sorted(filter(str.isidentifier, tops)), plugins
            )
            found.programs = [
                e.name for e in each.files or () if e.parts[-2:-1] == ("bin",)
            ] * is_own
            pin = lock.pins[name].digest if is_own and name in lock.pins else rest
            inventory.setdefault(pin, {})[name] = found
    pinned = {e for each in inventory.values() for found in each.values() for e in found.programs}
    inventory[rest][""] = Installed(
        "", programs=sorted({*os.listdir(f"{sys.prefix}/bin")} - pinned)
    )
    return inventory


class PackagedLibraries:
    """This tells the states of a target's libraries from its lock and from what jobs have found.

    Each answer is None where only a job can tell.
    """

    def __init__(self, lock: Lock, volume: Volume) -> None:
        self.lock, self._volume = lock, volume
        self.rest = digest_of(PYTHON, lock.conda, kit_libraries())
        self._whole = digest_of(self.rest, lock.pylock)  # The environment's other files go by this.
        self._inventory = self._stored()

    @property
    def is_known(self) -> bool:
        pins = self.rest, *(pin.digest for pin in self.lock.pins.values())
        return all(each in self._inventory for each in pins)

    def learn(self, found: Inventory) -> None:
        # A pin that its markers have kept from being installed is known too.
        self._keep({pin.digest: {} for pin in self.lock.pins.values()} | found)

    def learn_files(self, reads: Iterable[Read]) -> None:
        """Remember what a task has found in the environment, outside the libraries' folders."""
        known = self._inventory.get(self._whole, {})
        own = (
            e
            for e in reads
            if e.kind == InstalledFile.name and InstalledFile().is_of_packages(e.subject)
        )
        if new := {e.subject: Installed(e.state) for e in own if e.subject not in known}:
            self._keep({self._whole: known | new})

    def file(self, subject: str) -> str | None:
        found = self._inventory.get(self._whole, {}).get(subject)
        return found.state if found else None

    def may_have(self, program: str) -> bool:
        return not self.is_known or any(program in each.programs for each in self._installed())

    def _keep(self, found: Inventory) -> None:
        with _writing:
            others = [each for each in self._stored().items() if each[0] not in found]
            self._inventory = dict(others[-_MOST_PINS:]) | found
            self._volume.put(_INVENTORY, serial.dumps(self._inventory))

    def state(self, subject: str) -> str | None:
        if ELSEWHERE in subject:
            return None
        if module := module_named(subject):
            has_it = any(module in each.modules for each in self._installed())
            return "installed" if has_it else ABSENT if self.is_known else None
        pin = self.lock.pins.get(subject)
        known = self._inventory.get(pin.digest if pin else self.rest)
        if known is not None:
            return known[subject].state if subject in known else ABSENT
        if pin:
            return pin.version
        return None if self.lock.conda else kit_libraries().get(subject, ABSENT)

    def plugins(self, group: str) -> str | None:
        offered = (entry for each in self._installed() for entry in each.plugins)
        found = sorted({entry for own, entry in offered if group in ("", own)})
        return " ".join(found) if self.is_known else None

    def _installed(self) -> Iterator[Installed]:
        for digest in (self.rest, *(pin.digest for pin in self.lock.pins.values())):
            yield from self._inventory.get(digest, {}).values()

    def _stored(self) -> Inventory:
        return serial.loads_or_none(self._volume.get(_INVENTORY), Inventory) or {}
