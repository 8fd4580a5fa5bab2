"""Long metric series are stored once, as an object, and not again by each run that reuses them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from stepwell.model import serial
from stepwell.model.errors import DamagedError
from stepwell.model.records import MetricPoint, StepRecord
from stepwell.store.values import Values

_MOST_OF_A_STEP = 1000
_MOST_OF_AN_ITEM = 100


def is_long(points: Sequence[MetricPoint], *, of_item: bool) -> bool:
    return len(points) > (_MOST_OF_AN_ITEM if of_item else _MOST_OF_A_STEP)


def store_points(step: StepRecord, values: Values) -> None:
    """Give the record its `series`, if its metrics are too many for a journal's line."""
    by_item, step.series = step.metrics, None
    if sum(map(len, by_item.values())) > _MOST_OF_A_STEP or any(
        is_long(points, of_item=bool(item)) for item, points in by_item.items()
    ):
        # Items end in any order, and the same points must give the same object.
        in_order = {item: by_item[item] for item in sorted(by_item, key=lambda i: int(i or 0))}
        step.series = values.object_of(serial.dumps(in_order))


def without_points(step: StepRecord) -> StepRecord:
    """A plain step keeps its last values, which outlast any damage to the object."""
    if step.series is None:
        return step
    last = {point[0]: point for point in step.metrics.get("", ())}
    return replace(step, metrics={"": list(last.values())} if last else {})


def load_points(steps: Iterable[StepRecord], values: Values) -> None:
    for step in steps:
        if step.series:
            with suppress(DamagedError):  # `verify` lists it, and the next run stores it again
                data = values.read_bytes(step.series)
                step.metrics = serial.loads(data, dict[str, list[MetricPoint]])
