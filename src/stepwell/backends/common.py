"""Several backends share these helpers for handles, engines' listings and jobs' files."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from stepwell.backends.protocol import LOG_BYTES

Json = dict[str, Any]


def group_handles(handles: Iterable[str]) -> dict[str, list[str]]:
    """Group handles of the form `group/member`, so that an engine is asked once for each group."""
    members: dict[str, list[str]] = {}
    for group, _, member in (handle.partition("/") for handle in handles):
        members.setdefault(group, []).append(member)
    return members


def numbers_in(ranges: str) -> list[int]:
    """Expand a list of indexes as engines write it, such as `0-3,7`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [n for first, last in spans for n in range(int(first), int(last or first) + 1)]


def python_path(written: str | None, root: Path) -> str:
    """Resolve a target's `python` from the project root. A bare name is left to PATH."""
    python = os.path.expanduser(written or sys.executable)
    return str(root / python) if "/" in python else python


def log_tail(log: IO[bytes]) -> str:
    """Read as much of a log's end as `JobState.log` should hold."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_BYTES))
    return log.read().decode(errors="replace")
