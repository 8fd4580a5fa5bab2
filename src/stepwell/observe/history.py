"""This module sums up a task's events path by path. It looks at no file itself."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from stepwell.libraries import all_facts
from stepwell.observe.hooks.journal import Event, Op
from stepwell.observe.hooks.paths import FILE, FOLDER, LINK, State
from stepwell.observe.scope import ancestors

# Files with these suffixes are updated in place, and adapters may name more.
_DATABASES = (".db", ".sqlite", ".sqlite3")

# A place is a file and a line of the project's code, or None for a shell.
Place = tuple[str, int] | None


class ListingCall(NamedTuple):
    """This is one listing of a folder by the task."""

    moment: int  # This is the position of its event.
    names: list[str]
    patterns: list[str] | None  # It is None if every name mattered.
    place: Place = None


class History:
    """A history sums up all that a task did to one path.

    A read or a look counts only if it met what the task found there, and not the task's own work.
    """

    def __init__(self, first: State) -> None:
        self.first = first  # The path had this state when the task first met it.

        # These say what the task learnt of what it found.
        self.read = False
        self.readings = 0
        self.looked = False
        self.sized = False  # A look may have seen the size.
        self.hardlinked = False
        self.mentioned = False  # The code names it, so native code may have used it unseen.
        self.unfollowed: State = None  # A look that follows no link found this.
        self.asked: list[Place] = []  # The user's code looked at it from these places.
        self.read_unasked = False  # It was read before the first of those looks.
        self.listings: list[ListingCall] = []
        self.examined = False  # Before the task wrote, it could have noticed a file here.
        self.examined_folder = False  # It could have noticed a folder.

        # These say what the task changed. A moment is the position of an event.
        self.altered_at: int | None = None  # It first wrote then, or may have.
        self.owned = False  # Nothing is left of what it found.
        self.replaced = False
        self.updated = False  # It opened the file to read and write.
        self.wanted_folder = False  # It tried to make a folder here.
        self.arrived = False  # It renamed a folder to this path.
        self.removed: State = None  # The path had this state when it was first removed.
        self.read_back = False  # It read its own work.
        self.rewritten = False  # It wrote again after that.
        self.appended = False
        self.gone = False  # The last thing that it did was to remove the path.
        self.cleared_at: int | None = None  # It set out then to remove the whole folder.

    def add(self, moment: int, op: str, state: State, probe: bool) -> None:
        if op in (Op.STAT, Op.LSTAT, Op.LOOK):
            self._look(op, state, probe)
        elif op == Op.MENTION:
            self.mentioned = True
        elif op in (Op.READ, Op.EXECUTE, Op.HARDLINK):
            self.hardlinked |= op == Op.HARDLINK
            self.readings += 1
            self._read(state)
        elif op == Op.REMOVE and state is None:
            self.looked |= not self.owned
            self.owned = True  # Had anything been there, it would be gone.
        elif op == Op.MKDIR:
            self.wanted_folder = True
            if state is None:
                self._alter(moment, op, state)
        else:
            self._alter(moment, op, state)

    def written_natively(self, path: str, moment: int) -> None:
        """Note that a mentioned path has changed, where the hooks couldn't see how."""
        is_database = path.endswith((*_DATABASES, *all_facts("database_suffixes")))
        self._alter(moment, Op.UPDATE if is_database else Op.CREATE, self.first)

    def _look(self, op: str, state: State, probe: bool) -> None:
        if self.owned:
            return
        self.looked = True
        self.sized |= op != Op.LOOK and not probe and state is not None and state[0] == FILE
        if op == Op.LSTAT:
            self.unfollowed = state

    def _read(self, state: State) -> None:
        if self.owned:
            self.read_back = True
        elif state is not None and state[0] == FOLDER:
            self.looked = True
        else:
            self.read = True

    def _alter(self, moment: int, op: str, state: State) -> None:
        if self.altered_at is None:
            self.altered_at = moment
        self.replaced |= self.owned and op != Op.REMOVE
        self.appended |= op == Op.APPEND
        self.gone = op == Op.REMOVE
        if op == Op.UPDATE:
            self._read(state)
            self.updated = True
        elif op != Op.APPEND:
            self.owned = True
            self.replaced |= op != Op.REMOVE
            self.arrived |= op == Op.ARRIVE
            if op == Op.REMOVE and self.removed is None:
                self.removed = state
        self.rewritten |= self.read_back and op != Op.REMOVE


class Histories(dict[str, History]):
    """This maps each path that a task has used to its history."""

    def __init__(self, events: Iterable[Event]) -> None:
        super().__init__()
        self.temporary: set[str] = set()
        self.chmodded: set[str] = set()
        self.touched: set[str] = set()  # It opened these to write, and didn't empty them.
        self.told: set[str] = set()  # The writers of these asked for their position.
        # By path and aspect, this has what a look first found, and whether all looks were weak.
        self.metadata: dict[str, dict[str, tuple[str, bool]]] = {}
        # By event and path, this has the details that say how a config or a source was used.
        self.uses: dict[str, dict[str, list[Any]]] = {Op.OPENED: {}, Op.SOURCE: {}, Op.IDLE: {}}
        self.handed: set[str] = set()  # Compiled code was given these.
        self._arrived: set[str] = set()
        self._overwritten: set[str] = set()
        self._cleared: dict[str, int] = {}
        # These keep the events about a call's purpose until that call's own event comes.
        self._probes: Counter[str] = Counter()
        self._asides: dict[str, bool] = {}
        self._asked: dict[str, list[Place]] = {}
        self._listers: dict[str, Place] = {}
        self._patterns: dict[str, list[list[str] | None]] = {}
        marks = {
            Op.TEMPORARY: self.temporary,
            Op.CHMOD: self.chmodded,
            Op.TELL: self.told,
            Op.HANDED: self.handed,
            Op.OVERWRITE: self._overwritten,
        }
        notes: dict[str, dict[str, Any]] = {Op.ASIDE: self._asides, Op.LISTER: self._listers}
        for moment, (op, path, detail) in enumerate(events):
            if op in marks:
                marks[op].add(path)
            elif op in notes:
                notes[op][path] = detail
            elif op in self.uses:
                self.uses[op].setdefault(path, []).append(detail)
            elif op == Op.TOUCH:
                self.touched.update(() if path in self and self[path].owned else [path])
            elif op == Op.PROBE:
                self._probes[path] += 1
            elif op == Op.ASK:
                self._asked.setdefault(path, []).append(detail and tuple(detail))
            elif op == Op.MATCH:
                self._patterns.setdefault(path, []).append(detail)
            elif op == Op.LIST:
                waiting = self._patterns.get(path)
                patterns = waiting.pop() if waiting else None
                listing = ListingCall(moment, detail, patterns, self._listers.pop(path, None))
                self._of(path, (FOLDER, 0, 0, 0, 0)).listings.append(listing)
            elif op not in (Op.TAPPED, Op.WROTE):
                if op == Op.LOOK and detail is None and self._patterns.get(path):
                    self._listed_nothing(moment, path, self._patterns[path].pop())
                self._add(moment, op, path, detail)

    def cleared_at(self, path: str) -> int | None:
        """Return when the task first set out to remove a folder that is, or holds, this path."""
        if not self._cleared:
            return None
        moments = (self._cleared.get(each) for each in (path, *ancestors(path)))
        return min((moment for moment in moments if moment is not None), default=None)

    def _will_be_overwritten(self, path: str) -> bool:
        return bool(self._overwritten) and not self._overwritten.isdisjoint(ancestors(path + "/"))

    def _looked_closely(self, path: str, aspect: str, found: str, is_weak: bool) -> None:
        if path not in self or self[path].altered_at is None:
            aspects = self.metadata.setdefault(path, {})
            first, was_weak = aspects.get(aspect, (found, True))
            aspects[aspect] = first, was_weak and is_weak

    def _clear(self, moment: int, folder: str, state: State) -> None:
        if self.cleared_at(folder) is None:
            history = self._of(folder, state)
            history.cleared_at = self._cleared[folder] = moment
            history.owned |= state is None

    def _listed_nothing(self, moment: int, folder: str, patterns: list[str] | None) -> None:
        """Note that there was no folder. If the task makes one, the next run will find that."""
        history = self._of(folder, None)
        if patterns is None:
            history.add(moment, Op.READ, None, probe=False)
        else:  # To a glob, an empty folder is the same as none.
            history.listings.append(
                ListingCall(moment, [], patterns, self._listers.pop(folder, None))
            )

    def _of(self, path: str, state: State) -> History:
        if path not in self:
            moved_in = self._arrived and not self._arrived.isdisjoint(ancestors(path))
            self[path] = History(None if moved_in else state)
            if moved_in and state is not None:
                self[path].add(0, Op.CREATE, None, probe=False)
            elif state is None and self.cleared_at(path) is not None:
                self[path].owned = True  # Had anything been there, it would be gone.
        return self[path]

    def _add(self, moment: int, op: str, path: str, detail: Any) -> None:
        if op == Op.METADATA:
            return self._looked_closely(path, *detail)
        if op == Op.CLEAR:
            return self._clear(moment, path, detail and tuple(detail))
        state: State = detail and tuple(detail)
        history = self._of(path, state)
        followed = op not in (Op.LSTAT, Op.REMOVE) and not (state and state[0] == LINK)
        if followed and history.first and history.first[0] == LINK and not history.owned:
            history.first = state
        # A log that Python appends to may be shared with steps that run beside this one.
        untouched = history.altered_at is None and not history.read
        untouched &= op != Op.APPEND or path in self.handed
        if history.mentioned and untouched and followed and state != history.first:
            history.written_natively(path, moment)
        asked = self._asked.pop(path, ())
        if history.owned and self.cleared_at(path) is not None:
            asked = ()
        if op in (Op.STAT, Op.LSTAT, Op.LOOK):
            aside = self._asides.pop(path, None)
            aside = (not asked and self._will_be_overwritten(path)) or aside
            if history.altered_at is None and not history.owned:
                history.examined |= aside is None
                history.examined_folder |= not aside
        probe = op in (Op.STAT, Op.LSTAT) and self._probes[path] > 0
        # After an append its existence is the task's doing, but its size still isn't.
        if history.altered_at is None or not (history.owned or probe or op == Op.LOOK):
            history.read_unasked |= bool(asked) and not history.asked and history.read
            history.asked += [place for place in asked if place not in history.asked]
        if probe:
            self._probes[path] -= 1
        # Some libraries open a file before they replace it, just to see whether it is in use.
        if op == Op.CREATE and history.updated and path.endswith(all_facts("probed_suffixes")):
            history.read &= state != history.first
        if op == Op.ARRIVE:
            self._arrived.add(path)
        return history.add(moment, op, state, probe)
