"""A window on a step's log."""

import re

from stepwell.model.records import StepRecord
from stepwell.reports.text import settled_lines
from stepwell.store.folders import LOG
from stepwell.store.store import Store
from stepwell.web.contents import in_memory, stored

WINDOW_BYTES = 128_000
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")


def _plain(data: bytes) -> str:
    lines, redrawn = settled_lines(data)
    return _TERMINAL_CODE.sub("", "".join(f"{line}\n" for line in lines) + redrawn)


def log_window(
    store: Store, step: StepRecord, start: int | None, end: int | None
) -> dict[str, object]:
    """What follows `start` if that fits in a window, else the window before `end` or the log's end.

    `text` has the whole lines from `start` to `end`, and `rest` the line that is being written.
    """
    log = stored(store, LOG, f"{step.folder}/{LOG}") or in_memory(LOG, b"")
    end = log.size if end is None else min(end, log.size)
    is_sequel = start is not None and 0 <= end - start <= WINDOW_BYTES
    if start is None or not is_sequel:
        start = max(0, end - WINDOW_BYTES)
    data = log.read(start, end - start)
    if start and not is_sequel:
        skipped = data.find(b"\n", 0, -1) + 1
        start, data = start + skipped, data[skipped:]
    whole = data.rfind(b"\n") + 1
    return {
        "start": start,
        "end": start + whole,
        "size": log.size,
        "text": _plain(data[:whole]),
        "rest": _plain(data[whole:]),
    }
