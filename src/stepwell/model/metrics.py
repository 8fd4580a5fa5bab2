"""Metrics as they are logged, stored and read."""

import math
from collections.abc import Iterable, Mapping

from stepwell.model.records import MetricPoint

NOT_FINITE = ("nan", "inf", "-inf")


def storable(value: bool | float | str) -> bool | float | str:
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _loaded(value: object) -> object:
    return float(value) if isinstance(value, str) and value in NOT_FINITE else value


def last_values(points: Iterable[MetricPoint]) -> dict[str, object]:
    return {name: _loaded(value) for name, value, _ in points}


def series(points: Iterable[MetricPoint]) -> dict[str, list[tuple[float, object]]]:
    found: dict[str, list[tuple[float, object]]] = {}
    for name, value, position in points:
        earlier = found.setdefault(name, [])
        earlier.append((len(earlier) if position is None else position, _loaded(value)))
    return found


def step_metrics(by_item: Mapping[str, list[MetricPoint]]) -> dict[str, object]:
    """A plain step's last values, or for a map the list of its items' last values."""
    if "" in by_item:
        return last_values(by_item[""])
    lists: dict[str, list[object]] = {}
    for index in sorted(by_item, key=int):
        for name, value in last_values(by_item[index]).items():
            lists.setdefault(name, []).append(value)
    return dict(lists)
