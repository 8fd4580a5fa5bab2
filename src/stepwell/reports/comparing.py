"""What differs between runs. The page and `stepwell diff` both show this."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec import Struct

from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.records import StepRecord
from stepwell.reports.facts import MOST_ITEMS, Facts, read_facts, result_names
from stepwell.reports.runs import flat_params, headline_metrics, run_json, steps_so_far
from stepwell.reuse.diffs import Describe, read_description, source_diff
from stepwell.reuse.reasons import kind_of_read
from stepwell.store.store import Store
from stepwell.store.trees import digest_of

_CODE_KINDS = ("code", "global", "library", "python")
_DIGEST = re.compile("[0-9a-f]{32,}")
_SHORT_DIGEST = 8
_NAMED_STEPS = 5


class Row(Struct, omit_defaults=True):
    name: str
    values: list[Any]  # one for each run; None where it has no such thing
    kind: str = ""
    steps: list[str] = []  # that used this code or data
    diffs: dict[str, str] = {}  # of the source, from the first run to the one with this id
    same: bool = False


class Comparison(Struct):
    runs: list[dict[str, Any]]
    params: list[Row]
    labels: list[Row]
    metrics: list[Row]
    steps: list[Row]
    code: list[Row]
    data: list[Row]
    notes: list[str]


class _State(NamedTuple):
    exact: str
    summary: str = ""


def compare(store: Store, wanted: Sequence[str], *, with_same: bool = False) -> Comparison:
    """`with_same` keeps the parameters, labels, metrics and steps that are the same in all."""
    if len(wanted) < 2:
        raise UsageError(
            "comparing takes at least two runs",
            "For example: stepwell diff 7828 latest. `stepwell runs` lists them.",
        )
    records = [store.journals.find(each) for each in wanted]
    steps = [steps_so_far(store, record) for record in records]
    used = _Used(store, [record.id for record in records])
    for step_id in _names(steps):
        used.compare_step(step_id, [each.get(step_id) for each in steps])
    rows = partial(_rows, with_same=with_same)
    return Comparison(
        runs=[run_json(record) for record in records],
        params=rows([flat_params(record) for record in records]),
        labels=rows([record.labels for record in records]),
        metrics=rows([headline_metrics(each.values()) for each in steps]),
        steps=rows([{name: step.status for name, step in each.items()} for each in steps]),
        code=[row for row in used.rows.values() if row.kind in _CODE_KINDS],
        data=sorted((r for r in used.rows.values() if r.kind not in _CODE_KINDS), key=_is_a_value),
        notes=used.notes(),
    )


def _is_a_value(row: Row) -> bool:
    """Files and reads are listed first, as values mostly follow from them."""
    is_data = any(str(value).startswith(("File ", "Dir ")) for value in row.values)
    return row.kind == "argument" and not is_data


def _names(tables: Sequence[Mapping[Any, object]]) -> list[Any]:
    return list(dict.fromkeys(name for table in tables for name in table))


def _rows(tables: Sequence[Mapping[str, object]], with_same: bool) -> list[Row]:
    rows = []
    for name in _names(tables):
        # As text, 1 isn't True, and a missing value isn't None.
        same = len({name in table and serial.dumps(table[name]) for table in tables}) == 1
        if with_same or not same:
            rows.append(Row(name, [table.get(name) for table in tables], same=same))
    return rows


def _entries(facts: Facts) -> Iterator[tuple[str, str, _State]]:
    for part, digest in facts.code.items():
        kind, _, subject = part.partition(":")
        yield kind, subject, _State(digest)
    for name, given in facts.inputs.items():
        yield "argument", name, _State(given.digest, given.summary)
    for item in sorted(facts.items, key=lambda item: item.summary):
        yield "item", item.summary, _State(item.digest)
    for read in sorted(facts.reads):
        yield kind_of_read(read), read.subject, _State(read.state)


def _states(facts: Facts) -> dict[tuple[str, str], _State]:
    """One subject has several states if it was read in several ways, or items share a name."""
    found: dict[tuple[str, str], set[_State]] = {}
    for kind, subject, state in _entries(facts):
        found.setdefault((kind, subject), set()).add(state)
    return {
        name: min(states) if len(states) == 1 else _State(digest_of(sorted(states)))
        for name, states in found.items()
    }


def _shown(states: Sequence[_State | None]) -> list[str | None]:
    """Summaries, with the start of the digest where they don't tell the values apart."""
    present = {state for state in states if state}
    is_telling = len({state.summary for state in present}) == len(present)

    def words(state: _State) -> str:
        short = _DIGEST.sub(lambda digest: f"#{digest[0][:_SHORT_DIGEST]}", state.exact)
        return state.summary if state.summary and is_telling else f"{state.summary} {short}".strip()

    return [state and words(state) for state in states]


class _Used:
    """The code and data that differ, each once with all the steps that used it."""

    def __init__(self, store: Store, run_ids: list[str]) -> None:
        self._store = store
        self._run_ids = run_ids
        self._describe: Describe = cache(partial(read_description, store))
        self.rows: dict[object, Row] = {}
        self._unknown: list[str] = []
        self._partial: list[str] = []

    def compare_step(self, step_id: str, steps: Sequence[StepRecord | None]) -> None:
        if all(steps) and _have_the_same_results([step for step in steps if step]):
            return
        facts = self._facts(steps)
        if not all(facts) and any(step and step.started for step in steps):
            self._unknown.append(step_id)
        tables = [_states(each) if each else {} for each in facts]
        known = [table for table, each in zip(tables, facts, strict=True) if each]
        is_whole = all(each.is_whole for each in facts if each)
        if not is_whole and len(known) > 1 and any(step and step.items for step in steps):
            self._partial.append(step_id)
        for name in _names(known):
            found = {table.get(name) for table in known}
            may_be_unread = not is_whole and name[0] not in ("code", "global", "argument")
            if len(found - {None} if may_be_unread else found) > 1:
                states = tuple(table.get(name) for table in tables)
                if (name, states) not in self.rows:
                    diffs = self._diffs(name[1], facts, states) if name[0] == "code" else {}
                    self.rows[name, states] = Row(name[1], _shown(states), name[0], [], diffs)
                self.rows[name, states].steps.append(step_id)

    def _facts(self, steps: Sequence[StepRecord | None]) -> list[Facts | None]:
        maps = [step for step in steps if step and step.items is not None]
        names = [set(result_names(self._store, step)) for step in maps]
        shared = set.intersection(*names) if names else set()
        return [read_facts(self._store, step, shared) if step else None for step in steps]

    def notes(self) -> list[str]:
        notes = []
        if steps := some_of(self._unknown):
            notes.append(f"Not every run has a record of the code and data of {steps}.")
        if steps := some_of(self._partial):
            notes.append(f"Failed items of {steps}, and any past {MOST_ITEMS:,}, weren't compared.")
        return notes

    def _diffs(
        self, subject: str, facts: Sequence[Facts | None], states: Sequence[_State | None]
    ) -> dict[str, str]:
        first, *others = (
            next(filter(self._describe, each.descriptions if each else ()), "") for each in facts
        )
        diffs = {
            run_id: source_diff(subject, first, other, self._describe)
            for run_id, other, state in zip(self._run_ids[1:], others, states[1:], strict=True)
            if state != states[0]
        }
        return {run_id: diff for run_id, diff in diffs.items() if diff}


def some_of(steps: Sequence[str]) -> str:
    more = len(steps) - _NAMED_STEPS
    return ", ".join(steps[:_NAMED_STEPS]) + (f" and {more:,} more" if more > 0 else "")


def _have_the_same_results(steps: Sequence[StepRecord]) -> bool:
    """Then they had the same code, arguments and reads."""
    listed = {step.results.digest if step.results else "" for step in steps}
    return len(listed) == 1 and "" not in listed and not any(step.failed_items for step in steps)
