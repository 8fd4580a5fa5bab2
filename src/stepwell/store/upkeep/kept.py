"""What a store that is still too large holds, and why `gc` left it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from stepwell.store.store import INTERNAL
from stepwell.store.upkeep.space import Usage

_OF_RUNS = ("objects", "copies", "results", "variants", "journals", "checkpoints", "jobs")
_IN_PROGRESS = ("scratch", "outputs", "trash")


@dataclass
class Kept:
    bytes: int
    reason: str


def explain(files: Iterable[Usage], *, labelled: bool, active: bool) -> list[Kept]:
    """`labelled` and `active` say whether runs were spared for their labels, and as they run."""
    spared = ["--keep-label spares"] * labelled + ["are going on"] * active
    stuck = "what you may not remove, or what a process still uses"
    of_runs = f"the runs that {' or that '.join(spared)}, and all they use" if spared else stuck
    waiting = "working folders and trash, until the runs that are going on have ended"
    reasons = {
        **dict.fromkeys(("step folders", *_OF_RUNS), of_runs),
        **dict.fromkeys(_IN_PROGRESS, waiting if active else stuck),
        "exports": "the code of exported pipelines, until their records are deleted",
    }
    sizes: Counter[str] = Counter()
    for file in {file.identity: file for file in files}.values():
        sizes[reasons.get(_area(file.key), "the store's own records and index")] += file.size
    return [Kept(size, reason) for reason, size in sizes.most_common() if size]


def _area(key: str) -> str:
    top, *rest = key.split("/")
    if top != INTERNAL:
        return "step folders"
    return rest[1] if rest[0] == "local" and rest[1:] else rest[0]
