"""This module filters and sorts runs, for the page, `stepwell runs` and `sw.runs`.

A search has terms like `alpha<0.5 build=41 nightly`, all of which must hold.
"""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any, NamedTuple

from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.metrics import last_values
from stepwell.model.names import did_you_mean
from stepwell.model.records import RunRecord, StepRecord
from stepwell.model.units import iso_time
from stepwell.reports.runs import flat_params, metrics_json, steps_so_far
from stepwell.store.store import Store


class IndexedRun(NamedTuple):
    """A run with all that a table can show, search and sort by."""

    run: RunRecord
    counts: dict[str, int]
    fields: dict[str, Any]  # They have names like `labels.build` and `metrics.train.mse`.
    words: str  # A bare word is looked for in this text.
    metrics: dict[str, dict[str, Any]]  # They go by step, and then by name.

    def group(self, name: str) -> dict[str, Any]:
        """Give its labels, parameters or metrics, without the group's name in front."""
        start = f"{name}."
        return {k.removeprefix(start): v for k, v in self.fields.items() if k.startswith(start)}

    def row(self) -> dict[str, Any]:
        """Give all its fields. JSON has NaN and the infinities as text, and a row as numbers."""
        facts = {name: get(self.run) for name, get in _OF_THE_RUN.items()}
        metrics = last_values((f"metrics.{n}", v, None) for n, v in self.group("metrics").items())
        started = datetime.fromtimestamp(self.run.started, UTC)
        return facts | {"started": started} | self.fields | metrics


def indexed(run: RunRecord, steps: Collection[StepRecord]) -> IndexedRun:
    groups = {"labels": run.labels, "params": flat_params(run)}
    fields = {f"{g}.{name}": v for g, values in groups.items() for name, v in values.items()}
    words = [run.id, run.status, run.experiment, run.pipeline, *map(str, fields.values())]
    metrics = metrics_json(steps)
    fields |= {f"metrics.{s}.{name}": v for s, own in metrics.items() for name, v in own.items()}
    counts: dict[str, int] = Counter(step.status for step in steps)
    return IndexedRun(run, counts, fields, "\n".join(words).casefold(), metrics)


def known_fields(entries: Iterable[IndexedRun]) -> dict[str, None]:
    return dict.fromkeys(chain.from_iterable(entry.fields for entry in entries))


class RunQuery(NamedTuple):
    """A query says which runs are wanted, and in which order."""

    experiment: str | None = None
    labels: Mapping[str, str] = {}
    status: str | None = None
    where: str = ""
    sort: str = ""  # With `-` in front, the largest comes first.

    def admits(self, run: RunRecord) -> bool:
        """Tell whether a run passes the filters that need none of its steps."""
        return (
            self.experiment in (None, run.experiment)
            and self.status in (None, run.status)
            and self.labels.items() <= run.labels.items()
        )


def find_runs(store: Store, query: RunQuery, limit: int | None = None) -> list[IndexedRun]:
    """Return the runs that a query asks for. Without a sort, the newest come first."""
    if limit is not None and limit < 0:
        raise UsageError(f"the limit {limit} is negative", "Give a number of runs, or None.")
    for name, sign, wanted, _ in _TERM.findall(query.where):
        if wanted.startswith(("<", ">")) and sign == "=":
            raise UsageError(
                f"there is no sign ={wanted[0]}", f"Write {name}{wanted[0]}={wanted[1:]}."
            )
        if sign and not wanted:
            raise UsageError(f"the filter {name}{sign} has no value", "Write it like 'rate<0.5'.")
    admitted = filter(query.admits, store.journals.newest_first())
    records = list(admitted if query.where or query.sort else islice(admitted, limit))
    entries = store.objects.each(lambda e: indexed(e, steps_so_far(store, e).values()), records)
    if not entries:
        return []
    known = known_fields(entries)
    for name, *_ in _TERM.findall(query.where):
        if (
            name
            and name not in _OF_THE_RUN
            and not any(f".{e}".endswith(f".{name}") for e in known)
        ):
            # Unless it looks like a slip, it is a label that no run has yet.
            is_slip = did_you_mean(name, {field.rpartition(".")[2] for field in known})
            known = known if is_slip else known | {f"labels.{name}": None}
    found = matching(entries, query.where, known)
    if name := query.sort.removeprefix("-"):
        field, *others = _fields_named(name, known)
        if others:
            hint = f"Name one: {', '.join([field, *others][:8])}."
            raise UsageError(f"runs have several fields named '{name}'", hint)
        found = in_order(found, field, descending=query.sort.startswith("-"))
    return list(found[:limit])


_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TERM = re.compile(
    rf'({_QUOTED}|[^\s=!<>~"]+)\s*(!=|>=|<=|==?|[<>~])\s*({_QUOTED}|\S*)|({_QUOTED}|\S+)'
)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OF_THE_RUN: dict[str, Callable[[RunRecord], object]] = {
    **{name: operator.attrgetter(name) for name in ("id", "status", "experiment", "pipeline")},
    "sweep": lambda run: run.sweep or None,
    "git.commit": lambda run: (run.provenance and run.provenance.commit) or None,
    "git.branch": lambda run: (run.provenance and run.provenance.branch) or None,
    "started": lambda run: iso_time(run.started),
    "seconds": lambda run: run.finished and run.finished - run.started,
}


def _getter(field: str) -> Callable[[IndexedRun], Any]:
    if of_the_run := _OF_THE_RUN.get(field):
        return lambda entry: of_the_run(entry.run)
    return lambda entry: entry.fields.get(field)


def _text(value: object) -> str:
    return value if isinstance(value, str) else serial.dumps(value).decode()


def _number(value: Any) -> float | None:
    """Read a value as a number if it is one, so that the label "9" comes before "10"."""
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


def _fields_named(name: str, known: Collection[str]) -> list[str]:
    """Find the fields for a name that may lack its start: `mse` is each `metrics.STEP.mse`."""
    if name in _OF_THE_RUN or name in known:
        return [name]
    if fields := [field for field in known if field.endswith(f".{name}")]:
        return fields
    raise UsageError(
        f"No run has a label, parameter or metric named '{name}'.",
        did_you_mean(name, {field.rpartition(".")[2] for field in known}),
    )


def _with_term(
    entries: Sequence[IndexedRun], name: str, sign: str, wanted: str, known: Collection[str]
) -> list[IndexedRun]:
    getters = [_getter(field) for field in _fields_named(name, known)]
    test = _test(sign, wanted)
    return [
        entry
        for entry in entries
        if any((v := get(entry)) is not None and test(v) for get in getters) != (sign == "!=")
    ]


def matching(
    entries: Sequence[IndexedRun], search: str, known: Collection[str]
) -> Sequence[IndexedRun]:
    """Keep the entries for which every term holds. A half-typed term counts for nothing."""
    for name, sign, wanted, word in _TERM.findall(search):
        if word == "and":
            continue
        if word:
            folded = _unquoted(word).casefold()
            entries = [entry for entry in entries if folded in entry.words]
        elif wanted:
            entries = _with_term(entries, _unquoted(name), sign, _unquoted(wanted), known)
    return entries


def in_order(entries: Sequence[IndexedRun], field: str, descending: bool) -> list[IndexedRun]:
    """Sort by a field: numbers, then text, then runs that lack it. Ties keep their order."""
    numbers: list[tuple[Any, IndexedRun]] = []
    texts: list[tuple[Any, IndexedRun]] = []
    lacking: list[IndexedRun] = []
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
