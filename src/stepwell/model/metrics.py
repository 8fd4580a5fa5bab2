"""These functions turn logged metric points into what is stored and what users read."""

import math
from collections.abc import Iterable, Mapping

from stepwell.model.records import MetricPoint

NOT_FINITE = ("nan", "inf", "-inf")


def storable(value: bool | float | str) -> bool | float | str:
    """Turn NaN and the infinities into text, since JSON has no such numbers."""
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _loaded(value: object) -> object:
    return float(value) if isinstance(value, str) and value in NOT_FINITE else value


def last_values(points: Iterable[MetricPoint]) -> dict[str, object]:
    """Return the value that each metric had last."""
    return {name: _loaded(value) for name, value, _ in points}


def series(points: Iterable[MetricPoint]) -> dict[str, list[tuple[float, object]]]:
    """Return each metric's `(position, value)` pairs. A point without a position is counted."""
    return {
        name: [(n if at is None else at, _loaded(value)) for n, (_, value, at) in enumerate(own)]
        for name, own in _by_name(points).items()
    }


def step_metrics(by_item: Mapping[str, list[MetricPoint]]) -> dict[str, object]:
    """Return a plain step's last values, or for a map the list of its items' last values."""
    if "" in by_item:
        return last_values(by_item[""])
    lists: dict[str, list[object]] = {}
    for index in sorted(by_item, key=int):
        for name, value in last_values(by_item[index]).items():
            lists.setdefault(name, []).append(value)
    return dict(lists)


def continued(earlier: list[MetricPoint], later: list[MetricPoint]) -> list[MetricPoint]:
    """Join the points of two attempts, leaving out those that the later one has logged again."""
    before, after = _by_name(earlier), _by_name(later)
    kept = (_not_repeated(points, after.get(name, [])) for name, points in before.items())
    return [*(point for points in kept for point in points), *later]


def _by_name(points: Iterable[MetricPoint]) -> dict[str, list[MetricPoint]]:
    found: dict[str, list[MetricPoint]] = {}
    for point in points:
        found.setdefault(point[0], []).append(point)
    return found


def _not_repeated(earlier: list[MetricPoint], later: list[MetricPoint]) -> list[MetricPoint]:
    if len(earlier) == 1 and earlier == later:  # Every attempt logs it, as with a row count.
        return []
    positions = [position for _, _, position in earlier if position is not None]
    restart = later[0][2] if later else None
    if restart is None or len(positions) < len(earlier) or positions != sorted(positions):
        return earlier
    return [point for point, at in zip(earlier, positions, strict=True) if at < restart]
