"""Refuses a shipped project whose import, or whose pipeline's body, missed what stayed behind."""

import ast
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from stepwell.fingerprint.code.sources import read_source
from stepwell.reuse.imports import ImportReads, record_import_reads
from stepwell.reuse.left_behind import LeftBehind, is_dotenv, refuse

_IMPORT = "the project's import"


def check_globals(root: Path, reads: ImportReads, differing: Collection[str]) -> None:
    """Check a job, given the `global:` parts of its step's code that differ from the driver's.

    What only the pipeline's body uses may be missing, as the body doesn't run here.
    """
    if differing and (left := LeftBehind(root)):
        guessed = (read for part in differing for read in _guessed(part.partition(":")[2], root))
        seen = (read[1:] for each in reads.values() for read in each)
        refuse(_IMPORT, (name for read in (*seen, *guessed) for name in left.missed(*read)))


@contextmanager
def checked_body(root: Path, import_reads: ImportReads) -> Iterator[None]:
    """Check an exported task, which traces the pipeline itself and has no driver."""
    if not (left := LeftBehind(root)):
        yield
        return
    refuse(_IMPORT, _missed(left, import_reads))
    with record_import_reads(root, in_functions=True) as reads:
        yield
    refuse("the pipeline's body", _missed(left, reads))


def _missed(left: LeftBehind, reads: ImportReads) -> Iterator[str]:
    for _, kind, subject in (read for each in reads.values() for read in each):
        # A `.env` file itself doesn't count. Those of its variables that are read do.
        if not is_dotenv(os.path.basename(subject)):
            yield from left.missed(kind, subject)


def _guessed(name: str, root: Path) -> Iterator[tuple[str, str]]:
    """Take the text that went into a global for paths, as native code reads unseen at import."""
    home, _, bound = name.rpartition(".")
    module = sys.modules.get(home)
    if not (module and (file := getattr(module, "__file__", None))):
        return
    wanted = {bound}
    texts: list[str] = []
    for statement in reversed(ast.parse(read_source(file)).body):
        nodes = list(ast.walk(statement))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        binds = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        if getattr(statement, "name", None) in wanted or not wanted.isdisjoint(binds):
            wanted.update(each.id for each in names)
            values = [node.value for node in nodes if isinstance(node, ast.Constant)]
            values += (vars(module).get(each.id) for each in names)
            texts += (str(each) for each in values if isinstance(each, str | PurePath))
    # SQL has its paths in quotes, and a command between spaces.
    pieces = (p for each in texts for p in (each, *each.split("'"), *re.split(r"[\s\"<>|;]", each)))
    for text in dict.fromkeys(pieces):
        if text.strip("./*") and "\0" not in text and Path(root, text) != root:
            yield "glob" if "*" in text else "listing" if os.path.isdir(text) else "file", text
