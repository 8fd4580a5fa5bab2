"""Following what becomes of writable volumes, as a container's reads and writes can't be seen.

Each task notes in a ledger the files that changed while it ran. Those are its outputs. All other
files are inputs of every task that has the volume. A ledger that is lost costs one run.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from stepwell.filesystems.folder import append_to
from stepwell.fingerprint.files import FileDigests, digest_file, signature
from stepwell.model import serial
from stepwell.store.trees import digest_of

Signatures = dict[str, tuple[int, ...]]


def regular_files(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Those under a folder, or the file itself. Links to folders aren't followed."""
    paths = [top]
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [name for name in subfolders if name != ".stepwell"]
        paths += (os.path.join(folder, name) for name in names)
    for path in sorted(paths):
        with suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                yield path, status


def signatures(top: str) -> Signatures:
    return {path: signature(status) for path, status in regular_files(top)}


def note_changes(volume: str, ledger: str, before: Signatures, run_id: str) -> dict[str, str]:
    """The digests of the files that are new or changed, and "" for those that are gone."""
    after = signatures(volume)
    changed = {path: "" for path in before if path not in after}
    for path, now in after.items():
        if before.get(path) != now:
            with suppress(OSError):
                changed[path] = digest_file(path)
    if changed:
        lines = (serial.dumps((*entry, run_id)) + b"\n" for entry in changed.items())
        append_to(Path(ledger), b"".join(lines))
    return changed


def inputs_digest(volume: str, ledger: str, digests: FileDigests) -> str:
    """Of the files that no task left as they are."""
    left = {entry[:2] for entry in _entries(ledger)}
    found = []
    for path, status in regular_files(volume):
        try:
            content = digests.digest(path)
        except OSError:
            content = str(signature(status))
        if (path, content) not in left:
            found.append((os.path.relpath(path, volume), content))
    return digest_of(found)


@cache
def logs(ledger: str) -> frozenset[str]:
    """The files that several tasks of one run have changed in turn."""
    versions: Mapping[tuple[str, str], set[str]] = defaultdict(set)
    for path, digest, run_id in _entries(ledger):
        versions[path, run_id].add(digest)
    return frozenset(path for (path, _), found in versions.items() if len(found) > 1)


def _entries(ledger: str) -> list[tuple[str, ...]]:
    """Each is a path, its digest and the run."""
    try:
        lines = Path(ledger).read_bytes().splitlines()
    except OSError:
        return []
    return [entry for line in lines if (entry := serial.loads_or_none(line, tuple[str, str, str]))]
