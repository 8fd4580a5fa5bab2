"""Noting the secrets in the files that a project may have read before any step was watched."""

import os
from contextlib import suppress
from itertools import islice

from stepwell.fingerprint.code.sources import loaded_sources
from stepwell.loading.program import Program
from stepwell.model.secrecy import may_hold_settings, note_file

_MOST_FILES = 50
_MOST_NAMES = 1000


def note_project_secrets(program: Program) -> None:
    """A pipeline's body reads unwatched, so the settings at the top of the project count too."""
    reads = (read for each in program.import_reads.values() for read in each)
    paths = [subject for _, kind, subject in reads if kind == "file"]
    with suppress(OSError), os.scandir(program.root) as entries:
        paths += sorted(entry.name for entry in islice(entries, _MOST_NAMES))
    settings = islice(filter(may_hold_settings, dict.fromkeys(paths)), _MOST_FILES)
    for path in (*settings, *islice(loaded_sources(), _MOST_FILES)):
        note_file(os.path.join(program.root, path))
