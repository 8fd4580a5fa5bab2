"""The files and variables that code read at import time, when no step was being watched."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from stepwell.fingerprint.code.facts import Facts, digest_of
from stepwell.fingerprint.code.statements import Statement
from stepwell.fingerprint.state.imports import working_folder
from stepwell.model.reads import Uncheckable

ImportReads = Mapping[str, Sequence[tuple[int, str, str]]]

_UNCHECKABLE = ("clock", "connection")
_WRITE_MODES = frozenset(kind + rest for kind in "wax" for rest in ("", "b", "t", "+", "b+"))
# Shorter values turn up in ordinary data by chance.
_SECRET_LENGTH = 4
_UNNAMED_SECRET_LENGTH = 8
_LONGEST_PATH = 1024


class Outside:
    """Turns import-time reads into digests, and keeps their secrets out of the store."""

    def __init__(
        self,
        root: str,
        import_reads: ImportReads,
        state: Callable[[str, str], str],
        conceal: Callable[[str], str],
    ) -> None:
        self.root = root
        self.conceal = conceal
        self._import_reads = import_reads
        self._state = state
        self._digests: dict[tuple[str, str], str] = {}

    def count_recorded(self, facts: Facts, part: str, module: str, statement: Statement) -> None:
        """Count what a top-level statement was seen to read."""
        for line, kind, subject in self._import_reads.get(module, ()):
            if not statement.runs_line(line):
                continue
            if kind in _UNCHECKABLE:
                facts.uncheckable.add(Uncheckable(kind, subject))
            else:
                facts.parts.append((part, self._digest(kind, subject)))

    def named_variables(self, strings: Iterable[str]) -> list[str]:
        """Digests of the variables that these strings name, and of files that those name."""
        names = [name for name in strings if _is_variable(name)]
        values = [os.environ[name] for name in names]
        return [self._digest("env", name) for name in names] + self.named_files(values)

    def named_files(self, strings: Sequence[str], near: str = "") -> list[str]:
        """Digests of the files that these strings name, since native code reads unseen."""
        if not _WRITE_MODES.isdisjoint(strings):
            return []
        paths = filter(os.path.isfile, self.named_paths(strings, near))
        return [self._digest("file", path.removeprefix(self.root + os.sep)) for path in paths]

    def named_paths(self, strings: Iterable[str], near: str) -> Iterator[str]:
        """What exists when the strings are read as paths, from the root or from near a file."""
        here = os.path.dirname(near or os.path.join(self.root, ""))
        folders = dict.fromkeys([self.root, here, working_folder() or here])
        if here != self.root:
            folders[os.path.dirname(here)] = None
        for text in strings:
            if not text.strip("/.") or len(text) > _LONGEST_PATH:
                continue
            text = text.partition(":///")[2] or text  # such as sqlite:///data.db
            for folder in list(folders):
                path = os.path.normpath(os.path.join(folder, text))
                if os.path.exists(path):
                    yield path
                    if os.path.isdir(path):
                        folders[path] = None

    def secrets(self, source: str) -> list[str]:
        """Values of variables that may have found their way into the globals of this source."""
        return [
            value
            for name, value in self._candidates.items()
            if name in self._recorded_variables
            or (not self._import_reads and len(value) >= _UNNAMED_SECRET_LENGTH)
            or f'"{name}"' in source
            or f"'{name}'" in source
        ]

    @cached_property
    def _recorded_variables(self) -> set[str]:
        reads = (read for each in self._import_reads.values() for read in each)
        return {subject for _, kind, subject in reads if kind == "env"}

    @cached_property
    def _candidates(self) -> dict[str, str]:
        return {
            name: value
            for name, value in os.environ.items()
            if len(value) >= _SECRET_LENGTH and not value.startswith("/")  # paths are no secrets
        }

    def _digest(self, kind: str, subject: str) -> str:
        if (kind, subject) not in self._digests:
            self._digests[kind, subject] = digest_of(kind, subject, self._state(kind, subject))
        return self._digests[kind, subject]


def _is_variable(name: str) -> bool:
    return name.isidentifier() and name in os.environ
