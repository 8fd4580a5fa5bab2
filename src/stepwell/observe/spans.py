"""Works out which bytes of each file a task has appended."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from stepwell.observe.hooks.journal import Event, Op
from stepwell.observe.hooks.paths import FILE, look
from stepwell.observe.observation import Appended


def opens_untapped(events: Iterable[Event]) -> bool:
    """Whether a file was opened to append where no hook sees the writes, now or in a later task."""
    ops = [op for op, _, _ in events]
    return ops.count(Op.APPEND) > ops.count(Op.TAPPED)


def appended_by(events: Iterable[Event]) -> dict[str, Appended]:
    """Call it as the task ends, before the next one in its process can append."""
    starts: dict[str, int] = {}
    untapped: dict[str, int] = defaultdict(int)
    seen: dict[str, list[list[int]]] = {}
    for op, path, detail in events:
        if op == Op.APPEND and (detail is None or detail[0] == FILE):
            starts.setdefault(path, detail[1] if detail else 0)
            untapped[path] += 1
        elif op == Op.TAPPED:
            untapped[path] -= 1
        elif op == Op.WROTE:
            seen.setdefault(path, []).extend(detail)
    found = {}
    for path, start in starts.items():
        spans = sorted(seen.get(path, ()))
        # Forks that write through one descriptor at once may misplace their spans.
        is_exact = untapped[path] <= 0 and all(a[1] <= b[0] for a, b in pairwise(spans))
        if not is_exact:
            end = max(start, (look(path) or (FILE, 0))[1])
            is_exact = [span[:2] for span in spans] == [[start, end]]
            spans = spans if is_exact else [[start, end]]
        found[path] = Appended(spans, is_exact)
    return found
