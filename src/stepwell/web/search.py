"""Filtering and sorting runs by their fields: `alpha<0.5 build=41 nightly`."""

import math
import operator
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.names import did_you_mean
from stepwell.model.records import RunRecord
from stepwell.model.units import iso_time
from stepwell.web.index import Entry

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TERM = re.compile(
    rf'({_QUOTED}|[^\s=!<>~"]+)\s*(!=|>=|<=|==?|[<>~])\s*({_QUOTED}|\S*)|({_QUOTED}|\S+)'
)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OF_THE_RUN: dict[str, Callable[[RunRecord], object]] = {
    **{name: operator.attrgetter(name) for name in ("id", "status", "experiment", "pipeline")},
    "started": lambda run: iso_time(run.started),
    "seconds": lambda run: run.finished and run.finished - run.started,
}


def _getter(field: str) -> Callable[[Entry], Any]:
    if of_the_run := _OF_THE_RUN.get(field):
        return lambda entry: of_the_run(entry.run)
    return lambda entry: entry.fields.get(field)


def _text(value: object) -> str:
    return value if isinstance(value, str) else serial.dumps(value).decode()


def _number(value: Any) -> float | None:
    """Labels are text, and build 9 still comes before build 10."""
    if isinstance(value, int):
        return value
    try:
        return None if math.isnan(number := float(value)) else number
    except (TypeError, ValueError):
        return None


def _unquoted(word: str) -> str:
    if re.fullmatch(_QUOTED, word):
        with suppress(ValueError):
            return serial.loads(word.encode(), str)
    return word.strip('"')


def _test(sign: str, wanted: str) -> Callable[[Any], bool]:
    number = serial.loads_or_none(wanted.encode(), int) or _number(wanted)

    def equals(value: Any) -> bool:
        if isinstance(value, bool):
            return _text(value) == wanted.lower()
        return value == number if isinstance(value, int | float) else _text(value) == wanted

    def is_in_order(value: Any) -> bool:
        if number is None:
            return isinstance(value, str) and _ORDERS[sign](value, wanted)
        found = _number(value)
        return found is not None and _ORDERS[sign](found, number)

    if sign == "~":
        return lambda value: wanted.casefold() in _text(value).casefold()
    return is_in_order if sign in _ORDERS else equals


def fields_named(name: str, known: Collection[str]) -> list[str]:
    """A name may leave out its start: `mse` is every `metrics.STEP.mse`."""
    if name in _OF_THE_RUN or name in known:
        return [name]
    return [field for field in known if field.endswith(f".{name}")]


def _with_term(
    entries: Sequence[Entry], name: str, sign: str, wanted: str, known: Collection[str]
) -> list[Entry]:
    getters = [_getter(field) for field in fields_named(name, known)]
    if not getters:
        raise UsageError(
            f"No run has a label, parameter or metric named '{name}'.",
            did_you_mean(name, {field.rpartition(".")[2] for field in known}),
        )
    test = _test(sign, wanted)
    return [
        entry
        for entry in entries
        if any((v := get(entry)) is not None and test(v) for get in getters) != (sign == "!=")
    ]


def matching(entries: Sequence[Entry], search: str, known: Collection[str]) -> Sequence[Entry]:
    """The entries for which every term holds. One that is still being typed counts for nothing."""
    for name, sign, wanted, word in _TERM.findall(search):
        if word:
            folded = _unquoted(word).casefold()
            entries = [entry for entry in entries if folded in entry.words]
        elif wanted:
            entries = _with_term(entries, _unquoted(name), sign, _unquoted(wanted), known)
    return entries


def in_order(entries: Sequence[Entry], field: str, descending: bool) -> list[Entry]:
    """Numbers, then text, then the runs that lack the field. Equal ones keep their order."""
    numbers: list[tuple[Any, Entry]] = []
    texts: list[tuple[Any, Entry]] = []
    lacking: list[Entry] = []
    get = _getter(field)
    for entry in entries:
        value = get(entry)
        if value is None:
            lacking.append(entry)
        elif field == "id" or (number := _number(value)) is None:
            texts.append((_text(value).casefold(), entry))
        else:
            numbers.append((number, entry))
    for group in (numbers, texts):
        group.sort(key=operator.itemgetter(0), reverse=descending)
    return [entry for _, entry in (*numbers, *texts)] + lacking
