"""This module finds what differs between runs. The page and `stepwell diff` both show that."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec import Struct

from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.reads import Read
from stepwell.model.records import InputRecord, StepRecord
from stepwell.reports.runs import flat_params, headline_metrics, run_json, steps_so_far
from stepwell.reports.text import commit_line
from stepwell.reuse.kinds import kind_of_read
from stepwell.reuse.wording import Describe, read_description, source_diff
from stepwell.store.folders import Source
from stepwell.store.journals import ResultName
from stepwell.store.store import Store
from stepwell.store.trees import digest_of

MOST_ITEMS = 1000  # Only so many results of a map are read, as each is a file of its own.
_CODE_KINDS = ("code", "global", "library", "python")
_DIGEST = re.compile("[0-9a-f]{32,}")
_SHORT_DIGEST = 8
_NAMED_STEPS = 5


@dataclass
class StepInputs:
    """What a step of a run was given, read and ran, as far as the store still tells."""

    inputs: dict[str, InputRecord]
    code: dict[str, str]  # Each part of its code has its digest here.
    descriptions: list[str]  # Any of these objects has the sources of its code.
    reads: set[Read]
    items: set[InputRecord] = field(default_factory=set)  # A map got these items.
    sources: list[Source] = field(default_factory=list)  # It was given these of the user's files.
    is_whole: bool = True  # It is False if a failure or an unread item leaves some reads unknown.


def read_inputs(
    store: Store, step: StepRecord, last: Collection[ResultName] = (), most: int = MOST_ITEMS
) -> StepInputs | None:
    """Read a step's inputs from its `step.json`, and for a map from its items' results.

    Return None if the step never got its arguments, hasn't ended, or has lost that file. Of a map,
    `most` results are read, and those in `last` only if there is room.
    """
    has_ended = step.status not in ("waiting", "running")
    described = store.folders.description(step.folder) if has_ended else None
    if described is None or described.code is None:
        return None
    code = described.code
    used = StepInputs(
        {name: InputRecord(each.digest, each.summary) for name, each in described.inputs.items()},
        code.parts | {"python:": code.python},
        [code.description] if code.description else [],
        {Read(each.kind, each.subject, each.state) for each in described.reads},
        sources=described.sources,
    )
    if step.items is None:
        used.is_whole = step.status not in ("failed", "cancelled")
        return used
    names = sorted(store.journals.result_names(step), key=last.__contains__)
    results = store.results.made_by(names[:most])
    ended = sum(count for status, count in step.items.items() if status != "failed")
    used.is_whole = bool(results) and len(results) == len(names) and ended == step.total
    used.descriptions += {result.code for result in results}
    for result in results:
        used.reads.update(result.reads)
        used.items.update(i for name, i in result.inputs.items() if name == described.mapped)
    return used


class ComparisonRow(Struct, omit_defaults=True):
    """One thing that is compared, such as a parameter or a function, with its value in each run."""

    name: str
    values: list[Any]  # A run that has no such thing has None.
    kind: str = ""  # For code and data, it names the sort of thing.
    steps: list[str] = []  # These steps used this code or data.
    diffs: dict[str, str] = {}  # By run id, they show how the source differs from the first run's.
    same: bool = False


class Comparison(Struct):
    """Several runs side by side, as a table for each sort of thing. It is also the JSON answer."""

    runs: list[dict[str, Any]]
    commits: list[str]
    params: list[ComparisonRow]
    labels: list[ComparisonRow]
    metrics: list[ComparisonRow]
    steps: list[ComparisonRow]
    code: list[ComparisonRow]
    data: list[ComparisonRow]
    notes: list[str]  # They say what couldn't be compared.


class _Version(NamedTuple):
    """The form that a piece of code or data had in one run."""

    exact: str  # This digest or state decides whether two are the same.
    summary: str = ""


def compare(store: Store, wanted: Sequence[str], *, with_same: bool = False) -> Comparison:
    """Compare the runs that these ids, prefixes or `latest` name.

    `with_same` keeps the parameters, labels, metrics and steps that are the same in all.
    """
    if len(wanted) < 2:
        raise UsageError(
            "comparing takes at least two runs",
            "For example: stepwell diff 7828 latest. `stepwell runs` lists them.",
        )
    records = [store.journals.find(each) for each in wanted]
    steps = [steps_so_far(store, record) for record in records]
    differences = _Differences(store, [record.id for record in records])
    for step_id in _names(steps):
        differences.compare_step(step_id, [each.get(step_id) for each in steps])
    rows = partial(_rows, with_same=with_same)
    return Comparison(
        runs=[run_json(record) for record in records],
        commits=[commit_line(e.provenance) if e.provenance else "" for e in records],
        params=rows([flat_params(record) for record in records]),
        labels=rows([record.labels for record in records]),
        metrics=rows([headline_metrics(each.values()) for each in steps]),
        steps=rows([{name: step.status for name, step in each.items()} for each in steps]),
        code=[row for row in differences.rows.values() if row.kind in _CODE_KINDS],
        data=sorted(
            (r for r in differences.rows.values() if r.kind not in _CODE_KINDS), key=_is_a_value
        ),
        notes=differences.notes(),
    )


def _is_a_value(row: ComparisonRow) -> bool:
    """Tell whether the row is a plain argument. Those come last, as they follow from the rest."""
    is_data = any(str(value).startswith(("File ", "Dir ")) for value in row.values)
    return row.kind == "argument" and not is_data


def _names(tables: Sequence[Mapping[Any, object]]) -> list[Any]:
    """List the keys of all the tables, each once and in order."""
    return list(dict.fromkeys(name for table in tables for name in table))


def _rows(tables: Sequence[Mapping[str, object]], with_same: bool) -> list[ComparisonRow]:
    rows = []
    for name in _names(tables):
        # As text, 1 isn't True, and a missing value isn't None.
        same = len({name in table and serial.dumps(table[name]) for table in tables}) == 1
        if with_same or not same:
            rows.append(ComparisonRow(name, [table.get(name) for table in tables], same=same))
    return rows


def _entries(used: StepInputs) -> Iterator[tuple[str, str, _Version]]:
    for part, digest in used.code.items():
        kind, _, subject = part.partition(":")
        yield kind, subject, _Version(digest)
    for name, given in used.inputs.items():
        yield "argument", name, _Version(given.digest, given.summary)
    for item in sorted(used.items, key=lambda item: item.summary):
        yield "item", item.summary, _Version(item.digest)
    for read in sorted(used.reads):
        yield kind_of_read(read), read.subject, _Version(read.state)


def _versions(used: StepInputs) -> dict[tuple[str, str], _Version]:
    """Return the version of each kind and subject.

    Several are merged into one if the subject was read in several ways, or items share a name.
    """
    found: dict[tuple[str, str], set[_Version]] = {}
    for kind, subject, version in _entries(used):
        found.setdefault((kind, subject), set()).add(version)
    return {
        name: min(versions) if len(versions) == 1 else _Version(digest_of(sorted(versions)))
        for name, versions in found.items()
    }


def _shown(versions: Sequence[_Version | None]) -> list[str | None]:
    """Return the summaries, with the start of the digest where they don't tell versions apart."""
    present = {version for version in versions if version}
    is_telling = len({version.summary for version in present}) == len(present)

    def words(version: _Version) -> str:
        short = _DIGEST.sub(lambda digest: f"#{digest[0][:_SHORT_DIGEST]}", version.exact)
        if version.summary and is_telling:
            return version.summary
        return f"{version.summary} {short}".strip()

    return [version and words(version) for version in versions]


class _Differences:
    """Collects the code and data that differ, each once with all the steps that used it."""

    def __init__(self, store: Store, run_ids: list[str]) -> None:
        self._store = store
        self._run_ids = run_ids
        self._describe: Describe = cache(partial(read_description, store))
        self.rows: dict[object, ComparisonRow] = {}
        self._unknown: list[str] = []  # Some run has no record of these steps.
        self._partial: list[str] = []  # Only some items of these maps were compared.

    def compare_step(self, step_id: str, steps: Sequence[StepRecord | None]) -> None:
        if all(steps) and _have_the_same_results([step for step in steps if step]):
            return
        by_run = self._inputs(steps)
        if not all(by_run) and any(step and step.started for step in steps):
            self._unknown.append(step_id)
        tables = [_versions(each) if each else {} for each in by_run]
        known = [table for table, each in zip(tables, by_run, strict=True) if each]
        is_whole = all(each.is_whole for each in by_run if each)
        if not is_whole and len(known) > 1 and any(step and step.items for step in steps):
            self._partial.append(step_id)
        for name in _names(known):
            found = {table.get(name) for table in known}
            may_be_unread = not is_whole and name[0] not in ("code", "global", "argument")
            if len(found - {None} if may_be_unread else found) > 1:
                versions = tuple(table.get(name) for table in tables)
                if (name, versions) not in self.rows:
                    diffs = self._diffs(name[1], by_run, versions) if name[0] == "code" else {}
                    self.rows[name, versions] = ComparisonRow(
                        name[1], _shown(versions), name[0], [], diffs
                    )
                self.rows[name, versions].steps.append(step_id)

    def _inputs(self, steps: Sequence[StepRecord | None]) -> list[StepInputs | None]:
        """Read the step's inputs in each run. Results that all runs share are read last."""
        maps = [step for step in steps if step and step.items is not None]
        names = [set(self._store.journals.result_names(step)) for step in maps]
        shared = set.intersection(*names) if names else set()
        return [read_inputs(self._store, step, shared) if step else None for step in steps]

    def notes(self) -> list[str]:
        notes = []
        if steps := some_of(self._unknown):
            notes.append(f"Not every run has a record of the code and data of {steps}.")
        if steps := some_of(self._partial):
            notes.append(f"Failed items of {steps}, and any past {MOST_ITEMS:,}, weren't compared.")
        return notes

    def _diffs(
        self, subject: str, by_run: Sequence[StepInputs | None], versions: Sequence[_Version | None]
    ) -> dict[str, str]:
        first, *others = (
            next(filter(self._describe, each.descriptions if each else ()), "") for each in by_run
        )
        diffs = {
            run_id: source_diff(subject, first, other, self._describe)
            for run_id, other, version in zip(self._run_ids[1:], others, versions[1:], strict=True)
            if version != versions[0]
        }
        return {run_id: diff for run_id, diff in diffs.items() if diff}


def some_of(steps: Sequence[str]) -> str:
    """Name the first few steps, and count the rest."""
    more = len(steps) - _NAMED_STEPS
    return ", ".join(steps[:_NAMED_STEPS]) + (f" and {more:,} more" if more > 0 else "")


def _have_the_same_results(steps: Sequence[StepRecord]) -> bool:
    """Tell whether the steps used the same results, and so the same code, arguments and reads."""
    listed = {step.results.digest if step.results else "" for step in steps}
    return len(listed) == 1 and "" not in listed and not any(step.failed_items for step in steps)
