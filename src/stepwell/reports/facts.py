"""What a step of a run was given, read and ran, as far as the store still tells."""

from collections.abc import Collection
from dataclasses import dataclass, field

from stepwell.model.errors import DamagedError
from stepwell.model.reads import Read
from stepwell.model.records import InputRecord, StepRecord
from stepwell.store.store import Store

MOST_ITEMS = 1000  # of a map, whose results are each a read of their own

ResultName = tuple[str, str]  # its key, and the run that made it


@dataclass
class Facts:
    inputs: dict[str, InputRecord]
    code: dict[str, str]  # the digest of each part
    descriptions: list[str]  # of the code, any of which has its sources
    reads: set[Read]
    items: set[InputRecord] = field(default_factory=set)
    is_whole: bool = True  # False if some reads are unknown: of a failure, or of items not read


def result_names(store: Store, step: StepRecord) -> list[ResultName]:
    try:
        listed = store.values.read_bytes(step.results) if step.results else b""
    except DamagedError:
        return []
    return [(line[:64], line[65:]) for line in listed.decode().splitlines()]


def read_facts(
    store: Store, step: StepRecord, last: Collection[ResultName] = (), most: int = MOST_ITEMS
) -> Facts | None:
    """None if the step never got its arguments, hasn't ended, or has lost its `step.json`.

    Of a map, `most` results are read, those in `last` only if there is room.
    """
    has_ended = step.status not in ("waiting", "running")
    described = store.folders.description(step.folder) if has_ended else None
    if described is None or described.code is None:
        return None
    code = described.code
    facts = Facts(
        {name: InputRecord(each.digest, each.summary) for name, each in described.inputs.items()},
        code.parts | {"python:": code.python},
        [code.description] if code.description else [],
        {Read(each.kind, each.subject, each.state) for each in described.reads},
    )
    if step.items is None:
        facts.is_whole = step.status not in ("failed", "cancelled")
        return facts
    names = sorted(result_names(store, step), key=last.__contains__)
    results = store.results.made_by(names[:most])
    ended = sum(count for status, count in step.items.items() if status != "failed")
    facts.is_whole = bool(results) and len(results) == len(names) and ended == step.total
    facts.descriptions += {result.code for result in results}
    for result in results:
        facts.reads.update(result.reads)
        facts.items.update(i for name, i in result.inputs.items() if name == described.mapped)
    return facts
