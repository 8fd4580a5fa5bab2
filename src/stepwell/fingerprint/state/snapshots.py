"""Keeps the content of live objects at one moment, and finds the edits between then and now."""

import gc
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from operator import is_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from stepwell.fingerprint.files import digest_of
from stepwell.fingerprint.state.objects import (
    CACHE,
    Content,
    Edit,
    Mark,
    Sort,
    content_of,
    edits_between,
    fixed_links,
    has_room,
    is_client,
    is_database,
    is_library_class,
    is_namespace,
    labelled,
    members_of,
    module_named,
    sort_of,
    table_of,
)
from stepwell.fingerprint.values.names import SCALARS
from stepwell.libraries import traits_of

# This is a module's name, and then each link from it: whether that is fixed, and its label.
ObjectPath = tuple[Any, ...]

SMALL_BYTES = 1 << 20
# An import must stay quick, so a leaf beyond this size isn't hashed then.
_HASHED_AT_IMPORT_BYTES = 32 << 20
_MOST_OBJECTS_AT_IMPORT = 20_000  # This limit holds for each module.


class _Reached(NamedTuple):
    """This is an object in a snapshot, with the way by which the snapshot came to it."""

    value: Any
    sort: Sort
    parent: int  # This is an id. It is 0 for a module, and for an object that no path leads to.
    link: Any  # This is the last link of its path.
    in_library: bool = False  # It is a library's object, or lies inside one.


def size_of(leaf: Any) -> int:
    """Estimate how many bytes a leaf has."""
    if is_database(type(leaf)):
        return _HASHED_AT_IMPORT_BYTES  # It counts as large, so that a body seldom hashes it.
    with suppress(Exception):  # The object's own code may fail.
        if isinstance(leaf, list | tuple | dict | set):
            return len(leaf) * 1000
        if isinstance(size := getattr(leaf, "nbytes", None), int):
            return size
        if isinstance(shape := getattr(leaf, "shape", None), tuple) and len(shape) == 2:
            return int(shape[0] * shape[1] * 8)
    return 0


def digest_of_leaf(leaf: object) -> str:
    """Digest a leaf. The result is empty for one that turns out to be no data."""
    from stepwell.fingerprint.values.digest import digest_value

    try:
        if contents := traits_of(type(leaf)).contents:
            return digest_of(contents(leaf))
        return digest_value(leaf, root="/").digest
    except Exception:
        return ""


class Snapshot:
    """A snapshot keeps what some roots lead to, so that later changes can be found and undone.

    It has a shallow copy of each holder, and a digest of each leaf. Its tables go by `id`.
    """

    def __init__(self, *, into_steps: bool = False) -> None:
        self.places: dict[int, _Reached] = {}
        self.functions: list[FunctionType] = []  # These are the project's.
        self.leaves: list[Any] = []
        self.digests: dict[int, str] = {}
        self._into_steps = into_steps
        self._contents: dict[int, Content] = {}
        self._names: dict[int, set[str] | None] = {}  # It covers these globals, or with None all.
        self._copies: dict[int, bytes] = {}  # These are pickles of small leaves.
        self._unwalked: set[int] = set()  # These holders were beyond the limit, and are leaves.
        # `seal` fills these, so that all holders can be compared at once.
        self._tables: list[dict[Any, Any]] = []
        self._holders: list[object] = []
        self._seal: list[object] = []
        # The partly covered modules held this when they were last found unchanged.
        self._whole_modules: list[object] = []

    @classmethod
    def of_modules(cls, names: Iterable[str], *, is_hashed: bool = True) -> "Snapshot":
        snapshot = cls(into_steps=True)
        for name in names:
            snapshot.add_globals(name, None, _MOST_OBJECTS_AT_IMPORT)
        if not is_hashed:
            return snapshot
        small = (each for each in snapshot.leaves if size_of(each) <= _HASHED_AT_IMPORT_BYTES)
        snapshot.digests = {
            id(each): digest_of_leaf(each) for each in small if id(each) not in snapshot._unwalked
        }
        snapshot.seal(with_functions=False)
        return snapshot

    def add_globals(self, name: str, names: Collection[str] | None, limit: int = 0) -> None:
        """Cover these globals of a module, whether or not they exist. None stands for all."""
        module = sys.modules[name]
        key = id(module)
        self.places.setdefault(key, _Reached(module, Sort.HOLDER, 0, name))
        covered = self._names.get(key, set())
        if covered is None:
            return
        self._names[key] = None if names is None else covered.union(names)
        content = self._contents[key] = self._content(module)
        self._walk(self._members(key, content), limit)

    def add_objects(self, values: Iterable[object]) -> None:
        self._walk([(value, 0, None, False) for value in values], 0)

    def hash_leaves(self, digest: Callable[[Any], str], known: "Snapshot | None" = None) -> None:
        """Digest each leaf. Copy the small ones too, unless `known` has a copy that is good."""
        for leaf in self.leaves:
            found = self.digests[key := id(leaf)] = digest(leaf)
            if known and key in known._copies and known.digests[key] == found:
                self._copies[key] = known._copies[key]
            elif found and size_of(leaf) <= SMALL_BYTES:
                self._copies[key] = pickled_leaf(leaf)

    def seal(self, *, with_functions: bool = True) -> None:
        """Call it once the snapshot is whole, to let `has_same_entries` compare in bulk.

        Functions and their attributes are most of a module, so each import's check skips them.
        """
        skipped = () if with_functions else self.functions
        left_out = {*map(id, skipped), *(id(vars(each)) for each in skipped)}
        holders = [holder for holder, _ in self.entries() if id(holder) not in left_out]
        tables = (table_of(each) for each in holders if self._names.get(id(each)) is None)
        self._tables = [each for each in tables if each is not None]
        others = (e for e in holders if not issubclass(type(e), dict | type | ModuleType))
        # An empty tuple leads to nothing, so one in a list marks where each holder's part ends.
        parts = zip([*self._tables, *filter(has_room, others)], repeat([()]))
        self._holders = [*chain.from_iterable(parts)]
        self._seal = self._flattened()
        self._whole_modules = []

    def has_same_entries(self) -> bool:
        """Tell quickly whether all holders are unchanged. False may be a false alarm."""
        now = self._flattened()
        if len(now) != len(self._seal) or not all(map(is_, now, self._seal)):
            return False
        partly = (key for key, names in self._names.items() if names is not None)
        modules = [(self.places[key].value, self._contents[key]) for key in partly]
        spaces = [vars(each) for each, _ in modules]
        now = [*chain.from_iterable(spaces), *chain.from_iterable(map(dict.values, spaces))]
        if len(now) == len(self._whole_modules) and all(map(is_, now, self._whole_modules)):
            return True
        if any(edits_between(each, then, self._content(each)) for each, then in modules):
            return False
        self._whole_modules = now
        return True

    def _flattened(self) -> list[object]:
        """List all that the holders hold. The garbage collector leaves out some dicts' keys."""
        return [
            *gc.get_referents(*self._holders),
            *chain.from_iterable(map(dict.keys, self._tables)),
        ]

    def path_of(self, value: object) -> ObjectPath | None:
        links, place = [], self.places.get(id(value))
        while place:
            links.append(place.link)
            if not place.parent:
                return None if place.link is None else tuple(reversed(links))
            place = self.places[place.parent]
        return None

    def name_of(self, value: object, key: object = Mark.WHOLE) -> str:
        """Name the global through which it reached a holder's entry, for a message."""
        path = self.path_of(value)
        if path is None:
            return "a variable of the pipeline's body"
        return f"{path[0]}.{path[1][1] if path[1:] else key}"

    def covers(self, holder: object, key: object = Mark.WHOLE) -> bool:
        names = self._names.get(id(holder))
        return id(holder) in self.places and (names is None or key in names)

    def entries(self) -> Iterator[tuple[Any, Content]]:
        return ((self.places[key].value, content) for key, content in self._contents.items())

    def holders_of(self, held: set[int]) -> Iterator[object]:
        """Yield the objects that hold any of these, which are given by identity."""
        for key, (value, sort, *_) in self.places.items():
            content = fixed_links(value) if sort is Sort.FROZEN else self._contents.get(key, [])
            if not held.isdisjoint(map(id, members_of(content))):
                yield value

    def entry_edits(self) -> list[Edit]:
        """Return the edits from then to now, without a look into leaves."""
        return [
            edit
            for holder, content in self.entries()
            for edit in edits_between(holder, content, self._content(holder))
        ]

    def changed_leaves(
        self, digest: Callable[[Any], str] = digest_of_leaf, among: "Snapshot | None" = None
    ) -> list[Any]:
        known = (e for e in self.leaves if self.digests.get(id(e)) and (among or self).covers(e))
        return [each for each in known if digest(each) != self.digests[id(each)]]

    def edits_for(self, leaves: Iterable[object]) -> tuple[list[Edit], set[int]]:
        """Return the edits that hand changed leaves on, and the ids that have to go by value."""
        changed = set(map(id, leaves))
        if not changed:
            return [], changed
        frozen = self._frozen()
        while around := {key for key in frozen.keys() - changed if frozen[key] & changed}:
            changed |= around
        edits = []
        for holder, _ in self.entries():
            content = self._content(holder)
            if isinstance(content, dict) and type(holder) is not CACHE:
                edits += [Edit(holder, *each) for each in content.items() if id(each[1]) in changed]
            elif not changed.isdisjoint(map(id, members_of(content))):
                edits.append(Edit(holder, Mark.WHOLE, content))
        return edits, changed

    def undo(self, changed: Iterable[object]) -> tuple[list[Edit], list[object]]:
        """Return the edits from now to then, and the changed leaves that they can't bring back."""
        held = set().union(*self._frozen().values())
        copies, lost = {}, []
        for leaf in changed:
            if data := self._copies.get(id(leaf)):
                copies[id(leaf)] = pickle.loads(data)
            if not data or id(leaf) in held:  # A tuple or a bound method can't take the copy.
                lost.append(leaf)
        edits = []
        for holder, then in self.entries():
            if copies and isinstance(then, dict):
                then = {key: copies.get(id(value), value) for key, value in then.items()}
            elif copies:
                then = [copies.get(id(value), value) for value in then]
            edits += edits_between(holder, self._content(holder), then)
        return edits, lost

    def _frozen(self) -> dict[int, set[int]]:
        """Return what each tuple, bound method or the like holds, all by identity."""
        frozen = (each.value for each in self.places.values() if each.sort is Sort.FROZEN)
        return {id(each): set(map(id, fixed_links(each).values())) for each in frozen}

    def _content(self, holder: object) -> Content:
        if (names := self._names.get(id(holder))) is None:
            return content_of(holder)
        namespace = vars(holder)
        return {
            name: namespace[name] for name in sorted(namespace.keys() & names) if name[:2] != "__"
        }

    def _members(self, key: int, content: Content, is_inside: bool = False) -> list[Any]:
        if SCALARS.issuperset(map(type, members_of(content))):
            return []
        return [(each, key, (False, label), is_inside) for label, each in labelled(content).items()]

    def _walk(self, queue: list[Any], limit: int) -> None:
        """Take in all that the queue leads to.

        Each entry has a value, its parent's id, the link from that, and whether it lies inside a
        library's object that is known to be data.
        """
        limit = limit and limit + len(self.places)
        for value, parent, link, is_inside in queue:
            key = id(value)
            if type(value) in SCALARS or key in self.places:
                continue
            sort = sort_of(value)
            if sort is Sort.HOLDER and not is_inside and is_client(value):
                sort = Sort.OPAQUE
            elif sort is Sort.HOLDER and limit and len(self.places) > limit:
                if callable(value):
                    continue
                sort = Sort.LEAF
                self._unwalked.add(key)
            elif (sort is Sort.OPAQUE and is_namespace(value)) or (
                sort is Sort.FROZEN and not fixed_links(value)
            ):
                continue
            is_inside = is_inside or is_library_class(type(value))
            self.places[key] = _Reached(value, sort, parent, link, is_inside)
            if sort is Sort.LEAF:
                self.leaves.append(value)
            elif sort is Sort.HOLDER:
                content = self._contents[key] = content_of(value)
                queue += self._members(key, content, is_inside)
                self.functions += [value] * (type(value) is FunctionType)
            if sort in (Sort.HOLDER, Sort.FROZEN) and (self._into_steps or not _is_step(value)):
                links = fixed_links(value).items()
                queue += ((each, key, (True, label), is_inside) for label, each in links)


def _is_step(value: object) -> bool:
    return type(value).__name__ == "Step" and type(value).__module__.startswith("stepwell.")


def pickled_leaf(leaf: object) -> bytes:
    """Pickle a leaf. The result is empty if that fails."""
    try:
        return pickle.dumps(leaf, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return b""


class ObjectFinder:
    """A finder follows paths in this process. Use it before any edit, as it remembers contents."""

    def __init__(self) -> None:
        self._links: dict[tuple[int, bool], tuple[object, dict[Any, Any]]] = {}

    def find(self, path: ObjectPath) -> Any:
        """Return the object at a path, or raise LookupError if that leads nowhere here."""
        found = module_named(path[0])
        for is_fixed, label in path[1:]:
            if (key := (id(found), is_fixed)) not in self._links:
                links = fixed_links(found) if is_fixed else labelled(content_of(found))
                self._links[key] = found, links
            found = self._links[key][1][label]
        return found
