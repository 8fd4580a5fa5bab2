"""Sorts one step call's journal, and keeps what may count."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from stepwell.model.reads import Uncheckable
from stepwell.observe.hooks.journal import WHOLE, Event, Op
from stepwell.observe.scope import PathScope, ancestors, prefixes

_LOOKS = frozenset({Op.STAT, Op.LSTAT, Op.LOOK, Op.PROBE, Op.ASK, Op.ASIDE, Op.MKDIR})
_READS = _LOOKS | {Op.READ, Op.LIST, Op.MATCH, Op.LISTER, Op.MENTION, Op.EXECUTE, Op.HARDLINK}
_ON_THE_LINK = frozenset({Op.LSTAT, Op.REMOVE, Op.SYMLINK, Op.PROBE, Op.ASK, Op.ASIDE, Op.CLEAR})

_LOCAL = r"(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1?\]|\[::ffff:127\.[\d.]+\]|)(:\d+)"
# Name services, system logs and GPU drivers. A resolver "connects" to port 0 to rank addresses.
_SERVICES = (
    r".*:(0|53)|/dev/log|(/var)?/run/(nscd|systemd|nvidia-persistenced|avahi-daemon)/.*"
    r"|/var/lib/sss/.*|.*/nvidia-mps/.*|@cuda-.*"
)


class EventFilter:
    def __init__(self, scope: PathScope, declared: Sequence[str]) -> None:
        self.events: list[Event] = []
        self.env: set[str] = set()
        self.reads: dict[tuple[str, str, Any], None] = {}
        self.libraries: set[str] = set()
        self.imported: set[str] = set()
        self.uncheckable: set[Uncheckable] = set()
        self.seconds = 0.0
        self.count = 0
        self.forked = False
        self.spawned_python = False
        self._scope = scope
        self._given = [scope.canonical(path) for path in declared]
        self._declared = tuple(path + "/" for path in self._given)
        self._above_declared: set[str] | None = None
        self._links: dict[str, str] = {}  # that the task made
        self._copies: dict[str, list[str]] = {}
        self._connections: set[str] = set()
        self._listening: set[str] = set()
        self._runs_folders: set[str] = set()
        self._pauses = 0

    def take(self, events: Iterable[Event]) -> None:
        by_subject = {
            Op.ENV: self.env,
            Op.LIBRARY: self.libraries,
            Op.IMPORT: self.imported,
            Op.CONNECT: self._connections,
            Op.LISTEN: self._listening,
        }
        for op, subject, detail in events:
            self._pauses += (op == Op.PAUSE) - (op == Op.RESUME)
            if op == Op.RESUME or (self._pauses and detail != "nested"):
                continue
            self.count += 1
            if op in by_subject:
                by_subject[op].add(subject)
            elif op == Op.UNCHECKABLE:
                self.uncheckable.add(Uncheckable(detail, self._scope.subject(subject)))
            elif op == Op.NOTE:
                self._take_read(subject, *detail)
            elif op == Op.ENV_COPY:
                self._copies[subject] = detail
            elif op == Op.ENV_PASSED:
                self.env.update(self._copies.pop(subject, ()))
            elif op == Op.COST:
                self.seconds += detail
            elif op in (Op.FORK, Op.WORKER):
                self.forked = True
                self.spawned_python |= op == Op.WORKER
            else:
                self._take_path(op, self._scope.canonical(subject), detail)
        if self._copies:
            self.env.add(WHOLE)
        outward = filter(self._leads_out, self._connections)
        self.uncheckable.update(Uncheckable("connection", address) for address in outward)

    def _take_read(self, subject: str, kind: str, found: Any) -> None:
        if subject.startswith("/"):
            if self._scope.ignores(path := self._scope.canonical(subject)):
                return
            subject = self._scope.subject(path)
        self.reads[kind, subject, found] = None

    def _leads_out(self, address: str) -> bool:
        if address in self._listening or re.fullmatch(_SERVICES, address):
            return False
        local = re.fullmatch(_LOCAL, address.replace(os.uname().nodename + ":", ":", 1))
        return not (local and local[2] in self._listening)

    def _take_path(self, op: str, path: str, detail: object) -> None:
        if self._links:
            path = self._through_links(path, follow=op not in _ON_THE_LINK)
        if op == Op.SYMLINK:
            self._links[path] = self._scope.canonical(str(detail))
            return
        if op == Op.REMOVE:
            self._links.pop(path, None)
        if self._scope.ignores(path) and not self._counts_anyway(op, path):
            # Nothing there counts only while the folder holds no data, so that is a read.
            if (runs := self._scope.runs_folder(path)) and runs not in self._runs_folders:
                self._runs_folders.add(runs)
                self.events.append((Op.LIST, runs, []))
            return
        if op in _LOOKS and self._scope.is_on_the_way(path):
            return
        if op not in _READS or not self._is_declared(op, path):
            self.events.append((op, path, detail))

    def _counts_anyway(self, op: str, path: str) -> bool:
        if op == Op.READ:
            return self._scope.is_in_step_folder(path) and not os.path.isdir(path)
        return op == Op.LIST and path.endswith("-packages")

    def _through_links(self, path: str, follow: bool) -> str:
        """A link that the task made may be gone by the end, but what it led to was still read."""
        for _ in range(40):
            way = [path, *ancestors(path)] if follow else ancestors(path)
            link = next((step for step in way if step in self._links), None)
            if link is None:
                break
            path = self._links[link] + path[len(link) :]
        return path

    def _is_declared(self, op: str, path: str) -> bool:
        if (path + "/").startswith(self._declared):
            return True
        if self._above_declared is None:  # resolving links costs calls, so it waits for a need
            self._declared = prefixes(self._given)
            self._above_declared = {each for end in self._declared for each in ancestors(end)}
        return (path + "/").startswith(self._declared) or (
            op in _LOOKS and path in self._above_declared
        )
