"""The arbiter decides which run of a sweep may go on. It does no I/O and has no clock."""

import math
from collections.abc import Iterator

from msgspec import Struct

from stepwell.model.reads import ABSENT
from stepwell.model.records import StoredFile
from stepwell.scheduler.dispatch import JOBS_AT_ONCE, Capacity
from stepwell.scheduler.messages import Demand, Grant


class Lease(Struct):
    """A run asks for this before it prepares a node, and keeps it until the node has ended.

    It asks twice: first without keys, as it needs its own files to work those out.
    """

    node: str
    files: dict[str, str]  # The run's steps have left these, which must stay as they are.
    writers: dict[str, str]  # Those steps go by their ids here, each with its `signature`.
    keys: frozenset[str] = frozenset()
    signature: str = ""  # This digests the keys.
    is_preparing: bool = True  # Its hits may be putting files back.

    def conflicts_with(self, other: "Lease") -> bool:
        return (
            not self.keys.isdisjoint(other.keys)
            or any(other.files.get(path, digest) != digest for path, digest in self.files.items())
            or self._may_overwrite(other)
            or other._may_overwrite(self)
        )

    def _may_overwrite(self, other: "Lease") -> bool:
        """Tell whether this is another call of a step whose files the other run needs."""
        return (
            bool(self.signature) and other.writers.get(self.node, self.signature) != self.signature
        )


class Slot(Struct):
    """A run asks for this before it starts a batch, and keeps it until the batch has ended."""

    batch: int
    node: str
    target: str
    demand: Demand | None  # It is None if the batch runs on another machine.
    target_limit: int | None
    node_limit: int | None
    is_alone: bool = False  # No other run may do anything meanwhile.


class Prepared(Struct):
    """A node has been looked up."""

    node: str


class Collided(Struct):
    """A step has met another run in a file, so from now on the runs take turns at it."""

    node: str


class Edited(Struct):
    """A step has changed a file in place, so other runs wait with it until this run has ended."""

    node: str


class Wrote(Struct):
    """A task has made some files anew, has appended to others, and has changed some in place."""

    made: dict[str, str]  # One that was missing has its digest, as runs may share its step.
    appended: list[str]
    edited: list[str]


class Displaced(Struct):
    """A run has put other runs' files aside, as it had found nothing there."""

    files: list[StoredFile]


class Traced(Struct):
    """A run knows its graph. If its pipeline's body has written files, runs go one by one."""

    has_written: bool


class Release(Struct):
    """A run gives up the lease of a node or the slot of a batch, or no longer waits for it."""

    name: str | int
    paths: list[str] = []  # The node has left these.


class Granted(Struct):
    """The arbiter's answer to a lease or a slot."""

    name: str | int
    grant: Grant = Grant()
    is_alone: bool = False
    has_lapsed: bool = True  # Other runs may have changed files since the node's first lease.
    foreign: list[str] = []  # Other runs have left something else at these paths.
    grown: list[str] = []  # They have only appended to these files.


Request = Lease | Slot | Prepared | Collided | Edited | Wrote | Displaced | Traced | Release


class Arbiter:
    """It takes the requests of a sweep's runs, each of which goes by a number."""

    def __init__(self, capacity: Capacity, runs: int) -> None:
        self._capacity = capacity
        self._unfinished = runs
        self._waiting: dict[tuple[int, str | int], Lease | Slot] = {}
        self._leases: dict[tuple[int, str | int], Lease] = {}
        self._slots: dict[tuple[int, str | int], tuple[Slot, Grant]] = {}
        self._colliding: set[str] = set()
        self._editing: set[str] = set()  # Only the `_editor` may run these steps.
        self._editor: int | None = None
        self._overruled: set[tuple[int, str | int]] = set()  # These need their files put back.
        self.displaced: list[StoredFile] = []
        self._left: dict[str, int] = {}  # By path, this run's step was the last to leave it.
        self._makers: dict[str, dict[str | int, set[int]]] = {}  # These runs made each version.
        self._appenders: dict[str, set[int]] = {}
        self._edited: set[str] = set()
        self.most_runs: float = 1  # So many runs may go at once. The first one's body tells.
        self._bodies_write = False

    def handle(self, run: int, request: Request) -> list[tuple[int, Granted]]:
        """Take a request, and return what it lets any of the runs do."""
        renewed = None
        match request:
            case Lease(node):
                renewed = (run, node) if self._leases.pop((run, node), None) else None
                self._waiting[run, node] = request
            case Slot(batch):
                self._waiting[run, batch] = request
            case Prepared(node) if (run, node) in self._leases:
                self._leases[run, node].is_preparing = False
            case Collided(node):
                self._colliding.add(node)
            case Edited(node):
                self._editing.add(node)
                self._editor = run if self._editor is None else self._editor
            case Wrote():
                self._note(run, request)
            case Displaced(files):
                self.displaced += files
            case Traced(has_written):
                self._bodies_write |= has_written
                self.most_runs = 1 if self._bodies_write else math.inf
            case Release(name, paths):
                self._left |= {path: run for path in paths if not path.endswith("/")}
                self._release((run, name))
        return list(self._grants(renewed))

    def end(self, run: int) -> list[tuple[int, Granted]]:
        """Take back all that a run had, however it has ended."""
        self._unfinished -= 1
        self._editor = None if self._editor == run else self._editor
        for key in [*self._waiting, *self._leases, *self._slots]:
            if key[0] == run:
                self._release(key)
        return list(self._grants(None))

    def are_all_away(self, runs: int) -> bool:
        """Tell whether so many runs all have jobs elsewhere, and wait for nothing here."""
        away = {run for (run, _), (slot, _) in self._slots.items() if slot.demand is None}
        return len(away) == runs and not self._waiting

    def _note(self, run: int, wrote: Wrote) -> None:
        self._edited.update(wrote.edited)
        for path in wrote.appended:
            self._appenders.setdefault(path, set()).add(run)
        for path, digest in wrote.made.items():
            self._makers.setdefault(path, {}).setdefault(digest or run, set()).add(run)

    def _is_remade(self, run: int, path: str) -> bool:
        return any(run not in runs for runs in self._makers.get(path, {}).values())

    def _has_grown(self, run: int, path: str) -> bool:
        """Tell whether other runs have appended to a file, and have done nothing else to it."""
        return bool(self._appenders.get(path, set()) - {run}) and not self._is_remade(run, path)

    def _release(self, key: tuple[int, str | int]) -> None:
        self._waiting.pop(key, None)
        self._leases.pop(key, None)
        self._overruled.discard(key)
        if (held := self._slots.pop(key, None)) and held[0].demand:
            self._capacity.give_back(held[0].demand, held[1])

    def _grants(self, renewed: tuple[int, str | int] | None) -> Iterator[tuple[int, Granted]]:
        slots = [(run, each) for (run, _), each in self._waiting.items() if isinstance(each, Slot)]
        for run, slot in slots:
            slot.is_alone |= (run, slot.node) in self._overruled
            slot.is_alone |= slot.node in self._colliding or slot.node in self._editing
        slots = [(run, slot) for run, slot in slots if not self._is_parked(run, slot.node)]
        running = [(run, slot) for (run, _), (slot, _) in self._slots.items()]
        turn = next((run for run, slot in (*running, *slots) if slot.is_alone), None)
        is_full = False  # A large demand would otherwise starve behind small ones.
        for key in sorted(self._waiting, key=lambda each: each != renewed):
            (run, name), request = key, self._waiting[key]
            if turn not in (None, run):
                continue
            if isinstance(request, Lease):
                if self._take_lease(run, request):
                    foreign = self._foreign(run, request) if key != renewed else []
                    self._leases[key] = request
                    del self._waiting[key]
                    grown = [path for path in request.files if self._has_grown(run, path)]
                    yield (
                        run,
                        Granted(name, has_lapsed=key != renewed, foreign=foreign, grown=grown),
                    )
            elif self._is_parked(run, request.node):
                continue
            elif self._is_within_limits(request) and (not request.is_alone or self._is_quiet(run)):
                demand = request.demand
                if demand and (is_full or self._capacity.lack(demand)):
                    is_full |= bool(self._capacity.lack(demand._replace(gpus=0)))
                    continue
                own = sum(owner == run for owner, _ in slots) + self._capacity.in_use
                rivals = max(own, 1 if request.is_alone else self._unfinished)
                grant = self._capacity.take(demand, rivals) if demand else Grant()
                self._slots[key] = request, grant
                del self._waiting[key]
                self._editor = run if request.node in self._editing else self._editor
                lease = self._leases.get((run, request.node)) if request.is_alone else None
                foreign = self._foreign(run, lease, is_quiet=True) if lease else []
                yield run, Granted(name, grant, request.is_alone, foreign=foreign)

    def _is_parked(self, run: int, node: str) -> bool:
        return node in self._editing and self._editor not in (None, run)

    def _take_lease(self, run: int, lease: Lease) -> bool:
        """Tell whether nothing is in a lease's way. What waits for this run's end gives way."""
        rivals = [
            key for key, e in self._leases.items() if key[0] != run and lease.conflicts_with(e)
        ]
        waiting = ((owner, e) for (owner, _), e in self._waiting.items() if isinstance(e, Slot))
        parked = {owner for owner, slot in waiting if self._is_parked(owner, slot.node)}
        busy = {(owner, slot.node) for (owner, _), (slot, _) in self._slots.items()}
        for key in rivals:
            is_idle = key not in busy and not self._leases[key].is_preparing
            if not (run == self._editor and key[0] in parked and is_idle):
                return False
        self._overruled.update(rivals)
        return True

    def _foreign(self, run: int, lease: Lease, is_quiet: bool = False) -> list[str]:
        """List other runs' files in a lease's paths, unless one of its own steps is in there.

        Once it is quiet, every task that has added to a file has said so, unless it has failed.
        """
        own = [each for (owner, _), each in self._leases.items() if owner == run]
        folders = tuple(
            path
            for path in lease.files
            if path.endswith("/") and not any(path in e.files for e in own if e is not lease)
        )
        unwanted = [path for path in self._left if path.startswith(folders)] if folders else []
        absent = (path for path, digest in lease.files.items() if digest == ABSENT)
        unwanted += (
            path for path in absent if not any(path in e.files for e in own if e is not lease)
        )
        edited = set() if lease.node in self._colliding else self._edited
        return [path for path in unwanted if self._left.get(path, run) != run] + [
            path
            for path, digest in lease.files.items()
            if digest != ABSENT and not path.endswith("/")
            if self._is_remade(run, path)
            or (is_quiet and path not in edited and not self._has_grown(run, path))
        ]

    def _is_within_limits(self, slot: Slot) -> bool:
        running = [each for each, _ in self._slots.values()]
        on_target = sum(each.target == slot.target for each in running)
        of_node = sum(each.node == slot.node for each in running)
        most = slot.target_limit or (math.inf if slot.demand else JOBS_AT_ONCE)
        return on_target < most and of_node < (slot.node_limit or math.inf)

    def _is_quiet(self, run: int) -> bool:
        """Tell whether no other run has a batch, or is putting files back."""
        preparing = (key for key, lease in self._leases.items() if lease.is_preparing)
        return all(owner == run for owner, _ in (*self._slots, *preparing))
