"""This module reads the values of `--sweep`, and combines them."""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from itertools import product

from stepwell.loading.request import TypedText
from stepwell.model.errors import UsageError

_MOST_RUNS = 10_000
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def combinations(sweeps: Sequence[str], fixed: Collection[str]) -> list[dict[str, str]]:
    """Give the parameters of each run, with the last name changing fastest. `fixed` has `-p`'s."""
    values: dict[str, list[str]] = {}
    for sweep in sweeps:
        name, _, listed = sweep.partition("=")
        found = list(_split(name, listed))
        if not (name and all(found)):
            raise UsageError(
                f"--sweep {name}=... lacks a name or a value",
                "Write it like --sweep rate=0.1,0.01.",
            )
        if name in fixed:
            raise UsageError(f"both -p and --sweep give '{name}'", "Leave out one of them.")
        values.setdefault(name, []).extend(found)
    if (count := math.prod(map(len, values.values()))) > _MOST_RUNS:
        raise UsageError(
            f"the sweep has {count:,} combinations, and may have {_MOST_RUNS:,}",
            "Sweep over fewer values, or map a step over them in one run.",
        )
    return [dict(zip(values, each, strict=True)) for each in product(*values.values())]


def _split(name: str, listed: str) -> Iterator[str]:
    """Split at the commas outside brackets. A value in quotes keeps any, and is text."""
    start, awaited = 0, list[str]()
    for position, each in enumerate(listed + ","):
        if awaited[-1:] == [each]:
            awaited.pop()
        elif awaited and awaited[-1] in "'\"":
            continue
        elif each in _CLOSERS or (
            each in "'\"" and (awaited or not listed[start:position].strip())
        ):
            awaited.append(_CLOSERS.get(each, each))
        elif each == "," and not awaited:
            value = listed[start:position].strip()
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            yield TypedText(json.dumps(value[1:-1])) if is_quoted else value
            start = position + 1
    if awaited:
        raise UsageError(f"the values of {name} lack a closing {awaited[-1]}", "Add it.")
