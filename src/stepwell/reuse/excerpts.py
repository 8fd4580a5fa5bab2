"""An excerpt is the part of a file that a task used: a config's entries, or a script's code.

The task's reads still have the whole file. When that has changed, its excerpt decides.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache

from stepwell.fingerprint.code.entries import Path, entries_of
from stepwell.fingerprint.code.parsing import ParsingSource, entries_parsed, parse
from stepwell.fingerprint.code.scripts import digest_scripts, unused_functions
from stepwell.fingerprint.code.sources import read_source
from stepwell.fingerprint.files import digest_bytes, digest_of
from stepwell.fingerprint.values.digest import digest_value
from stepwell.fingerprint.values.outline import outline_of, within, without_secrets
from stepwell.model import credentials, serial
from stepwell.model.records import Excerpt, Result
from stepwell.model.secrecy import holds_secrets
from stepwell.observe.machine import Machine
from stepwell.reuse.footprint import Footprint
from stepwell.reuse.kinds import FileContent

SCRIPTS = "python"
_LARGEST = 1 << 18  # A larger file is data, and not worth parsing twice.


class Excerpts:
    """This takes excerpts of files as they are now. Threads may share it."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._source, self._parse = cache(ParsingSource), cache(parse)
        # The items of a map mostly agree in these two.
        self._uses: dict[object, tuple[str, set[Path]] | None] = {}
        self._taken: dict[object, Excerpt] = {}

    def of(self, result: Result, footprint: Footprint) -> list[Excerpt]:
        """Take the excerpts for a task that has just ended."""
        digests = {e.subject: e.state for e in result.reads if e.kind == FileContent.name}
        found: list[Excerpt] = []
        # A failure here only leaves the whole file to count, and parsers raise all sorts.
        for path in sorted(footprint.parsed.keys() & digests.keys()):
            with suppress(Exception):
                found += self._of_config(path, footprint, digests)
        with suppress(Exception):
            texts = {path: self._read(path, digests) for path in footprint.scripts.keys() & digests}
            # A server may have called what the child itself didn't.
            idle = {path: () if result.uncheckable else footprint.scripts[path] for path in texts}
            unused = {path: unused_functions(texts[path], idle[path]) for path in sorted(texts)}
            found += [self._take(SCRIPTS, unused, texts)] if texts else []
        return found

    def now(self, excerpt: Excerpt) -> Excerpt | None:
        """Take the same excerpt again, or return None if its files no longer allow that."""
        with suppress(Exception):
            texts = {path: self._read(path, {}) for path in excerpt.files}
            return self._take(excerpt.parser, excerpt.files, texts)
        return None

    def _of_config(
        self, path: str, footprint: Footprint, digests: Mapping[str, str]
    ) -> Iterator[Excerpt]:
        def source(file: str) -> ParsingSource:
            subject = self._machine.scope.subject(os.path.abspath(file))
            return self._source(
                self._read(subject, digests) if subject in digests else read_source(file)
            )

        data, uses = self._read(path, digests), []
        for calls in footprint.parsed[path]:
            texts = (digests.get(self._machine.scope.subject(call[0])) for call in calls)
            if (key := (repr(calls), *texts)) not in self._uses:
                self._uses[key] = entries_parsed(calls, source)
            uses.append(self._uses[key])
        parsers = {use and use[0] for use in uses}
        if len(parsers) == 1 and (parser := parsers.pop()):
            paths = sorted({serial.dumps(e).decode() for use in uses if use for e in use[1]})
            yield self._take(parser, {path: paths}, {path: data})

    def _read(self, path: str, digests: Mapping[str, str]) -> bytes:
        """Read a file, which must still have its digest if one is given."""
        if not os.path.isfile(located := self._machine.scope.locate(path)):
            raise FileNotFoundError(path)
        with open(located, "rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST or digests.get(path) not in (None, digest_bytes(data)):
            raise ValueError(path)
        return data

    def _take(self, parser: str, files: dict[str, list[str]], texts: dict[str, bytes]) -> Excerpt:
        if (key := (parser, repr(files), *sorted(texts.items()))) not in self._taken:
            if parser == SCRIPTS:
                self._taken[key] = Excerpt(parser, files, digest_scripts(texts, files))
            else:
                self._taken[key] = self._of_entries(parser, files, *texts.values())
        return self._taken[key]

    def _of_entries(self, parser: str, files: dict[str, list[str]], data: bytes) -> Excerpt:
        config, [(path, listed)] = self._parse(parser, data), files.items()
        paths: list[Path] = [serial.loads(each.encode(), Path) for each in listed]
        entries = entries_of(config, paths) or {"": [config]}
        digest = digest_value(entries, root="").digest
        # One entry alone is easier to guess from its digest than a file is.
        if credentials.secrets_in_value("", config):
            digest = digest_of(self._machine.conceal(digest))
        is_secret = holds_secrets(self._machine.scope.locate(path))
        outline = without_secrets(
            [] if is_secret else outline_of(config), self._machine.secrets, os.path.basename(path)
        )
        return Excerpt(parser, files, digest, within(outline, entries))
