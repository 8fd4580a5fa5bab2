"""Decides, path by path, what was an input and what an output.

The test for each rule is the next run: it must be reused only if running would do the same.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache, cached_property

from stepwell.fingerprint.files import FileDigests
from stepwell.model.reads import ABSENT, Read, Uncheckable
from stepwell.observe import states
from stepwell.observe.guards import Purpose, is_sweep, purpose_of_test
from stepwell.observe.guesses import resembles_path
from stepwell.observe.history import Histories, History, Listing
from stepwell.observe.hooks.paths import (
    FILE,
    FOLDER,
    LINK,
    SPECIAL,
    UNREADABLE,
    State,
    look,
    names_in,
)
from stepwell.observe.observation import Appended, Observation
from stepwell.observe.scope import Scope, ancestors
from stepwell.observe.states import is_log, kind_of

_MKDTEMP = r"/tmp[a-z0-9_]{8}$"


class ReadResolver:
    """Its reads have absolute subjects."""

    def __init__(
        self,
        observation: Observation,
        scope: Scope,
        files: FileDigests,
        known: Mapping[str, tuple[State, str]],
    ) -> None:
        """`known` has the digests of the files that earlier steps left, with their states then."""
        self._known = known
        self.reads: set[Read] = set()
        self.uncheckable: set[Uncheckable] = set()
        self.written: set[str] = set()
        self.made: set[str] = set()
        self.changed: set[str] = set()
        self.appended: dict[str, Appended] = {}
        self.removed: set[str] = set()
        self.cleared: set[str] = set()
        self.wary: set[str] = set()
        self.lost: set[str] = set()
        self.consumed: set[str] = set()
        self._spans = observation.appended
        self._scope, self._files = scope, files
        self._search_path = [
            scope.canonical(os.path.normpath(each)) for each in observation.search_path
        ]
        self._histories = histories = Histories(observation.events)
        for path in [path for path, history in histories.items() if history.mentioned]:
            self._resolve_mention(path, histories[path])
        self._altered: dict[str, dict[str, int]] = {}  # folder -> name -> when
        self._fleeting = set(histories.temporary)  # nothing at or under these counts
        for path, history in histories.items():
            if history.altered_at is not None:
                folder, name = os.path.split(path)
                self._altered.setdefault(folder, {})[name] = history.altered_at
                if history.first is None and history.replaced and not os.path.lexists(path):
                    self._fleeting.add(path)
        for path, history in histories.items():
            if self._counts(path):
                self._settle(path, history)
            if history.replaced and not history.gone and not os.path.lexists(path):
                self.lost.add(path)
        for path in histories.chmodded - self.written - self.made:
            if self._counts(path) and kind_of(look(path)) == FILE:
                self.reads.add(Read("mode", path, states.mode_state(path)))
        self.wary |= histories.touched & self.written
        self._find_wary()
        self._drop_implied()

    @cached_property
    def _purpose(self) -> Callable[[str, int], Purpose]:
        return cache(purpose_of_test)

    @cached_property
    def _is_sweep(self) -> Callable[[str, int], bool]:
        return cache(is_sweep)

    def _resolve_mention(self, path: str, history: History) -> None:
        """Native code may have read or written it. How it ends up tells which."""
        now = look(path)
        if kind_of(now) == FOLDER:
            before = history.listings[0].names if history.first and history.listings else ()
            for name in states.visible(path, names_in(path) or (), self._scope).difference(before):
                child = f"{path}/{name.rstrip('/')}"
                entry = self._histories.setdefault(child, History(None))
                self._resolve_mention(child, entry)
        if history.altered_at is not None or history.read or kind_of(history.first) == FOLDER:
            return
        if history.first != now:
            history.written_natively(path, -1)
        elif now is not None or resembles_path(self._scope.subject(path)):
            history.read = True

    def _counts(self, path: str) -> bool:
        if states.database_of(path) in self._histories:
            return False
        return path not in self._histories.temporary and (
            not self._fleeting or self._fleeting.isdisjoint(ancestors(path))
        )

    def _settle(self, path: str, history: History) -> None:
        if path in self._fleeting:
            self._settle_fleeting(path, history)
        elif history.cleared_at is not None:
            self.cleared.add(path)
            if not os.path.lexists(path):
                self.removed.add(path)
        listings = [each for each in history.listings if not self._is_all_own(path, each)]
        if listings and path not in self._fleeting:
            present = names_in(path)
            if present is not None:
                now = states.visible(path, present, self._scope)
                for listing in listings:
                    self._settle_listing(path, listing, now)
            elif history.first and any(each.patterns != [] for each in listings):
                self.changed.add(path)
        if history.altered_at is not None and not self._is_untouched(path, history):
            self._settle_output(path, history)
        elif history.wanted_folder and kind_of(history.first) == FOLDER:
            self.made.add(path)
            self._keep_decisive(path, history)
        elif not self._settle_program(path, history):
            self._settle_input(path, history)

    def _settle_fleeting(self, path: str, history: History) -> None:
        """The task made this and removed it again, as it would remove one that was there."""
        if not path.startswith(self._scope.root + "/"):
            return
        sought = (name for name, each in self._histories.items() if each.altered_at is None)
        may_recur = history.wanted_folder and not re.search(_MKDTEMP, path)
        has_sought = may_recur and any(name.startswith(f"{path}/") for name in sought)
        if history.cleared_at is not None or has_sought:
            self.reads.add(Read("path", path, ABSENT))  # what it read in there isn't counted
        elif history.gone and not (history.wanted_folder or history.examined):
            self.removed.add(path)

    def _is_all_own(self, folder: str, listing: Listing) -> bool:
        """Whether it had cleared the folder, so that the listing shows only what it has done."""
        cleared_at = self._histories.cleared_at(folder)
        if cleared_at is None or listing.moment < cleared_at:
            return False
        altered = self._altered.get(folder, {})
        seen = states.visible(folder, listing.names, self._scope)
        return listing.patterns == [] or all(name.rstrip("/") in altered for name in seen)

    def _is_untouched(self, path: str, history: History) -> bool:
        """Whether a file that might have been written or removed was in fact only read."""
        if history.removed and not history.replaced and history.removed == look(path, False):
            history.read |= history.read_back
            return True
        if history.owned or not history.read or history.first is None:
            return False
        # An empty one is a lock or the like: its place is with the outputs, to be put back.
        return history.first[1] > 0 and self._is_as_found(path, history)

    def _is_as_found(self, path: str, history: History) -> bool:
        first, now = history.first, look(path)
        log = self._histories.get(path + "-wal")
        if log is not None and log.first is not None and log.first[1]:
            # Every commit goes through the log, so an unchanged log leaves only housekeeping.
            last = log.removed or look(path + "-wal")
            return last is not None and last[1:3] == log.first[1:3]
        if log is not None and (last := look(path + "-wal")) and last[1]:
            return False
        # A run that reuses a step links to its folder's files, which moves their ctime too.
        if first and now and (history.hardlinked or self._scope.is_in_step_folder(path)):
            return first[:3] == now[:3]
        return first == now

    def _settle_input(self, path: str, history: History) -> None:
        kind = kind_of(history.first)
        if history.unfollowed and (history.unfollowed[0] == LINK or not history.read):
            self.reads.add(Read("link", path, states.link_state(path, self._scope)))
            if history.unfollowed[0] == LINK and history.unfollowed != look(path, follow=False):
                self.changed.add(path)
        if history.read and kind in (UNREADABLE, SPECIAL):
            self.uncheckable.add(Uncheckable("path", path))
        elif history.read and kind == FILE:
            self._settle_content("file", path, states.content_state(path, self._files), path)
        elif kind != LINK and (history.read or history.looked):
            if kind != kind_of(look(path)):
                self.changed.add(path)
            elif history.sized:
                self.reads.add(Read("size", path, states.size_of(history.first)))
            elif history.unfollowed is None:
                self.reads.add(Read("file" if history.read else "path", path, kind))

    def _settle_content(self, kind: str, subject: str, state: str, path: str) -> None:
        if not self._is_as_found(path, self._histories[path]):  # asked after it was hashed
            self.changed.add(path)
        elif state == UNREADABLE:
            self.uncheckable.add(Uncheckable("path", path))
        else:
            self.reads.add(Read(kind, subject, state))

    def _settle_program(self, path: str, history: History) -> bool:
        """A search along PATH is one read, of whatever the name leads to."""
        folder, name = os.path.split(path)
        beside_python = folder == os.path.dirname(sys.executable)
        if not beside_python and (
            folder not in self._search_path or (folder + "/").startswith(self._scope.root + "/")
        ):
            return False
        found = states.find_program(name, self._search_path)
        missing = kind_of(history.first) in (ABSENT, UNREADABLE)
        if path != found and not (missing and folder in self._search_path):
            if not beside_python or kind_of(history.first) == FOLDER:
                return False
            if os.path.realpath(path) == os.path.realpath(sys.executable):
                return True  # the key has its version
            found, name = None if missing else path, states.BESIDE_PYTHON + name
        state = states.program_state(found, self._files)
        if found == path and history.read:
            self._settle_content("program", name, state, path)
        else:
            self.reads.add(Read("program", name, state))
        return True

    def _settle_output(self, path: str, history: History) -> None:
        first, now = history.first, look(path, follow=False)
        is_lock = history.updated and now is not None and not now[1] and not (first and first[1])
        if first is None and self._is_cleared(history):
            history.replaced = True
        elif history.read and not is_lock:
            if first is not None:
                self._settle_consumed(path, history, is_gone=now is None)
                return
            self.reads.add(Read("file", path, ABSENT))  # had it been there, it would have been read
        if now is None:
            self._settle_removal(path, history)
            return
        self._keep_decisive(path, history)
        if history.replaced or history.updated:
            self._add_output(path, history)
        elif path in self._spans:
            self.appended[path] = self._spans[path]
        # What it appends may depend on what is there, as a header does.
        asks = history.examined or path in self._histories.told
        if history.appended and asks and not (is_log(path) or self._is_cleared(history)):
            self.reads.add(Read("filled", path, states.fill_of(history.first)))

    def _settle_consumed(self, path: str, history: History, is_gone: bool) -> None:
        """What it read is no longer there, so only an earlier step can tell what that was."""
        state, digest = self._known.get(path, (None, ""))
        if state != history.first or history.updated:
            self.changed.add(path)
            self.consumed.add(path)
            if is_gone and kind_of(history.first) == FOLDER:
                self.cleared.add(path)
            return
        self.reads.add(Read("file", path, digest))
        if is_gone:
            self.removed.add(path)
        elif history.replaced:
            self._add_output(path, history)
        elif path in self._spans:
            self.appended[path] = self._spans[path]

    def _settle_removal(self, path: str, history: History) -> None:
        if history.first is None:
            self._keep_decisive(path, history)
        elif self._is_decisive(history):
            self._settle_consumed(path, history, is_gone=True)
        elif self._histories.cleared_at(path) is None:
            self.removed.add(path)

    def _add_output(self, path: str, history: History) -> None:
        own_link = not history.first or history.first[0] == LINK or history.removed is not None
        kind = kind_of(look(path, follow=not own_link))
        if kind == FILE and os.path.islink(path):
            self.written.add(os.path.realpath(path))
            self.reads.add(Read("link", path, states.link_state(path, self._scope)))
        elif kind == FILE:
            self.written.add(path)
        elif kind in (FOLDER, LINK):
            self.made.add(path)
        if kind == FOLDER and history.arrived:
            for name in names_in(path) or ():
                self._add_output(f"{path}/{name.rstrip('/')}", _MOVED_IN)

    def _find_wary(self) -> None:
        """The task found nothing at these, so there is no telling what it does to what is there."""
        guarded: set[str] = set()  # folders whose absence may have been the reason to fill them
        for path in self.made | self.written:
            history = self._histories.get(path)
            if history is None or history.first is not None:
                continue
            is_folder = path in self.made and not os.path.islink(path)
            if not (history.examined_folder if is_folder else history.examined):
                continue
            purposes = {place and self._purpose(*place) for place in history.asked} or {None}
            if self._is_cleared(history):
                self.cleared.update([path] if is_folder else ())
            elif purposes != {Purpose.PREPARES}:
                guarded.add(path)
                if not is_folder or not purposes.isdisjoint({None, Purpose.MAY_CLEAR}):
                    self.wary.add(path)
        if guarded:
            files = (path for path in self.made | self.written if not os.path.isdir(path))
            self.wary.update(path for path in files if not guarded.isdisjoint(ancestors(path)))

    def _is_cleared(self, history: History) -> bool:
        """Whether the task began by making sure that nothing was there."""
        place = history.asked[0] if history.asked else None
        return (
            place is not None
            and self._purpose(*place) is Purpose.CLEARS
            and not history.read_unasked
        )

    def _is_decisive(self, history: History) -> bool:
        if history.asked and history.rewritten and not self._is_cleared(history):
            return True
        # A test of its size or age is no guard, unless it only leads to a header.
        purposes = (self._purpose(*place) for place in history.asked if place)
        if history.sized and any(history.owned or each is Purpose.MAY_CLEAR for each in purposes):
            return True
        # A shell's tests can't be read, but those of folders nearly always guard a mkdir.
        return any(
            self._purpose(*place) is Purpose.DECIDES if place else not history.wanted_folder
            for place in history.asked
        )

    def _keep_decisive(self, path: str, history: History) -> None:
        if self._is_decisive(history):
            if history.sized:
                self.reads.add(Read("size", path, states.size_of(history.first)))
            elif kind_of(history.first) != LINK:
                self.reads.add(Read("path", path, kind_of(history.first)))

    def _settle_listing(self, folder: str, listing: Listing, now: set[str]) -> None:
        altered = self._altered.get(folder, {})
        seen = states.visible(folder, listing.names, self._scope)
        # What it wrote before it listed, it would list in any run. So too if it heeded no name.
        is_blind = listing.patterns == [] or self._only_serves_removal(folder, listing)
        own = {
            spelling
            for name, moment in altered.items()
            if moment < listing.moment or is_blind
            for spelling in (name, name + "/")
        }
        expected = (seen - own) | (now & own)
        for pattern in listing.patterns or ["*"]:
            names, current = states.matching(expected, pattern), states.matching(now, pattern)
            if names - current or any(name.rstrip("/") not in altered for name in current - names):
                self.changed.add(folder)
                continue
            # It saw these before it wrote them, so putting them back won't make the listing hold.
            for name in names.intersection(altered) - own:
                self.reads.add(Read("path", f"{folder}/{name}", FILE))
            if pattern == "*":
                self.reads.add(Read("listing", folder, states.listing_state(names)))
            else:
                self.reads.add(Read("glob", f"{folder}/{pattern}", states.listing_state(names)))

    def _only_serves_removal(self, folder: str, listing: Listing) -> bool:
        """Whether it sweeps old files away, so that what counts is how it leaves the folder."""
        names = self._altered.get(folder, {})
        return (
            bool(names)
            and listing.place is not None
            and all(self._histories[f"{folder}/{name}"].owned for name in names)
            and self._is_sweep(*listing.place)
        )

    def _drop_implied(self) -> None:
        """That a folder exists goes without saying if something in it was read or written."""
        if not self.reads:
            return
        used = [path for path, each in self._histories.items() if each.first or each.replaced]
        implied = {folder for path in [*used, *self.written] for folder in ancestors(path)}
        implied.update(path for path, history in self._histories.items() if history.listings)
        self.reads = {
            read for read in self.reads if read.state != FOLDER or read.subject not in implied
        }


_MOVED_IN = History(None)
_MOVED_IN.arrived = True
