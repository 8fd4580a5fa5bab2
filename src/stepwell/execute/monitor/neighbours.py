"""In a job, what lies beside a task's files and folders of the project, as labels do beside images.

Data that was shipped is read in place, as a local step reads it. Other data comes as a private
copy, beside which there is nothing. A task that looks there must not take that for the truth.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from stepwell.model.errors import StepwellError
from stepwell.model.reads import ABSENT, Read
from stepwell.model.urls import is_url
from stepwell.model.values import DIR, Value
from stepwell.observe.hooks.journal import Journal, Op
from stepwell.observe.states import matching
from stepwell.reuse.left_behind import LeftBehind, refuse
from stepwell.store.encoding.paths import COPIES
from stepwell.store.store import Store

_IN_TREE = re.compile(rf".*/{COPIES}[0-9a-f]{{8}}/[^/]+/", re.DOTALL)
_LOOKS = (Op.READ, Op.STAT, Op.LSTAT, Op.LOOK)


def is_of_the_project(data: Value) -> bool:
    """Whether a job has got this from its driver's project."""
    return bool(data.origin) and not (is_url(data.origin) or os.path.isabs(data.origin))


def shipped_path(data: Value, root: Path, store: Store) -> Path | None:
    """Where the job's copy of the project has this very data, if it does."""
    path, local = root / data.origin, store.local_files
    with suppress(StepwellError, OSError):
        if (local.folder if data.codec == DIR else local.file)(path).digest == data.digest:
            return path
    return None


class Neighbours:
    """Follows one batch's journal for the paths that its tasks tried beside their copies."""

    def __init__(self, journal: Path, root: Path, left_behind: LeftBehind) -> None:
        self._journal, self._root, self._left_behind = journal, root, left_behind
        self._offset = 0
        # By tree of copies: the paths that were tried, each with its pattern if it was listed.
        self._tried: dict[str, set[tuple[str, str]]] = {}

    def check(self, copies: Iterable[tuple[Value, Path]]) -> list[Read]:
        """Refuse a task that has missed something. Gives its reads of what the project lacks."""
        paths = {str(path): data.origin for data, path in copies if is_of_the_project(data)}
        trees = {path.removesuffix(end) for path, end in paths.items() if path.endswith(end)}
        if not trees:
            return []
        self._catch_up()
        inside = tuple(f"{path}/" for path in paths)
        missed: list[str] = []
        reads = []
        for tree in trees:
            for name, pattern in self._tried.get(tree, ()):
                if not f"{tree}{name}/".startswith(inside):
                    found = self._in_project(name, pattern)
                    missed += (each for each in found if not os.path.lexists(tree + each))
                    reads += [] if pattern else [Read("path", name, ABSENT)]
        refuse("it", missed)
        return reads

    def _in_project(self, name: str, pattern: str) -> Iterator[str]:
        if not pattern:
            yield from self._left_behind.missed("path", name)
            yield from [name] if (self._root / name).exists() else []
            return
        yield from self._left_behind.missed("glob", os.path.join(name, pattern))
        shipped = (each.name for each in (self._root / name).glob("[!.]*"))
        yield from (os.path.join(name, each) for each in matching(shipped, pattern))

    def _catch_up(self) -> None:
        patterns: dict[str, list[str]] = {}
        with closing(Journal(str(self._journal), private=True)) as journal:
            journal.skip(self._offset)
            self._offset = self._journal.stat().st_size  # an event may be taken twice
            for op, path, detail in journal.news():
                if op == Op.MATCH:
                    patterns[path] = detail
                elif (op == Op.LIST or (op in _LOOKS and detail is None)) and (
                    found := _IN_TREE.match(path + "/")
                ):
                    wanted = patterns.pop(path, ["*"]) if op == Op.LIST else [""]
                    tried = self._tried.setdefault(found[0], set())
                    tried.update((path[found.end() :], each) for each in wanted)
