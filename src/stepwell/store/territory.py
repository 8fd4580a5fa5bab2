"""What in a store's folder is Stepwell's own. The user may keep data beside that."""

import os
import re
from pathlib import Path

IGNORE_FILE, IGNORE_ALL = ".gitignore", b"*\n"
_DEFAULT_TOP = "runs"
_DEEPEST = 4  # levels of a layout above a run's folders


def own_paths(folder: Path, internal: str, run_ids: set[str]) -> list[Path]:
    """The store's records, and each folder that holds step folders and nothing else."""
    own = [folder / internal]
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
    except OSError:
        entries = {}
    ignore_file = entries.get(IGNORE_FILE)
    if ignore_file and ignore_file.is_file() and ignore_file.stat().st_size == len(IGNORE_ALL):
        own.append(folder / IGNORE_FILE)
    if _DEFAULT_TOP not in entries:
        own.append(folder / _DEFAULT_TOP)
    for name, entry in entries.items():
        runs = None if name == internal else _count_runs(entry, run_ids, _DEEPEST)
        # An empty folder may be waiting for the user's data.
        if runs or (runs == 0 and name == _DEFAULT_TOP):
            own.append(folder / name)
    return own


def _count_runs(entry: os.DirEntry[str], run_ids: set[str], depth: int) -> int | None:
    """How many runs' folders it is or holds. None if it has anything else."""
    if not entry.is_dir() or depth < 0:
        return None
    if entry.name in run_ids or not run_ids.isdisjoint(re.split("[^0-9a-f]+", entry.name)):
        return 1
    total = 0
    try:
        with os.scandir(entry) as listing:
            for each in listing:
                if (count := _count_runs(each, run_ids, depth - 1)) is None:
                    return None
                total += count
    except OSError:
        return None
    return total
