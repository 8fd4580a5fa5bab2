"""These classes give users their stored runs, as Python objects and as JSON."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, overload

from msgspec.structs import asdict

from stepwell.model import serial
from stepwell.model.metrics import series, step_metrics, storable
from stepwell.model.records import RunRecord, StepRecord, StoredFile
from stepwell.model.units import iso_time
from stepwell.model.values import Value
from stepwell.reuse.wording import Describe, reason_diff, reason_json
from stepwell.store.liveness import has_died
from stepwell.store.store import Store

_MOST_WORDS = 10
_MOST_ENTRIES = 1000


def _load(store: Store, value: Value | None, run: RunRecord | None) -> Any:
    """Load a value with the code of its run, or without a run with this process's."""
    from stepwell.reports import stored_data  # Only this needs the authoring layer.
    from stepwell.reports.stored_code import code_of

    if value is None:
        return None
    with code_of(store, run, value := store.values.expanded(value)):
        return store.values.load(value, partial(stored_data.bind, store))


class StepRun:
    """One step of a run, with its status, metrics, reasons and value."""

    def __init__(self, store: Store, record: StepRecord, run: RunRecord | None = None) -> None:
        self._store = store
        self._record = record
        self._stored = run  # Its value is loaded with the code of this run.
        self.id = record.id
        self.name = record.name
        self.status: str = record.status
        self.target = record.target
        self.metrics: dict[str, Any] = step_metrics(record.metrics)
        self.reasons = [reason_json(reason) for reason in record.reasons]
        self.output_url = store.volume.url(record.folder)
        self.items = record.items
        self.reused_from = record.origin or None
        self.error = record.failure.message if record.failure else None

    @property
    def series(self) -> dict[str, list[tuple[float, Any]]]:
        """Every logged `(step, value)` of each metric. A map has none of its own."""
        return series(self._record.metrics.get("", []))

    @property
    def log(self) -> str:
        return self._store.folders.read_log(self._record.folder).decode(errors="replace")

    @cached_property
    def result(self) -> Any:
        """The step's value, loaded on first use. None if it gave none."""
        return _load(self._store, self._record.value, self._stored)

    def to_json(self) -> dict[str, Any]:
        """Return the step as `stepwell show --json` prints it. No value is loaded."""
        record = self._record
        always = ("id", "name", "status", "target", "metrics", "reasons", "output_url")
        optional = {
            "items": record.items,
            "reused_from": record.origin,
            "attempts": record.attempts,
            "skip_reason": record.skip_reason,
            "notes": record.notes,
            "cpu_seconds": round(record.cpu_seconds, 6),
            "peak_bytes": record.peak_bytes,
            "watching_share": record.watching_share,
            "error": record.failure and asdict(record.failure),
            "failed_items": [
                {"index": each.index, "item": each.item, "error": asdict(each.failure)}
                for each in record.failed_items
            ],
        }
        return {
            **{name: getattr(self, name) for name in always},
            "seconds": round(record.seconds, 6),
            **{name: value for name, value in optional.items() if value},
        }

    def __repr__(self) -> str:
        return f"<StepRun {self.id}: {self.status}>"


def explained(step: StepRun, describe: Describe) -> dict[str, Any]:
    """Return the step as JSON, with a diff for each change of code."""
    reasons = [
        reason_json(reason) | ({"diff": diff} if (diff := reason_diff(reason, describe)) else {})
        for reason in step._record.reasons
    ]
    return step.to_json() | {"reasons": reasons}


def steps_so_far(store: Store, run: RunRecord) -> dict[str, StepRecord]:
    """Read a run's steps by id. Those that haven't ended get the metrics published so far.

    If the run's driver has died, what its tasks have left is first added to the journal.
    """
    if died := has_died(run):
        from stepwell.jobs.orphans import recover

        recover(store, run)
    steps = store.journals.steps(run)
    unfinished = "cancelled" if died else "running"
    running = {s.folder: s for s in steps if s.status == unfinished and s.items is None}
    for folder, points in store.folders.live_metrics([*running]).items():
        running[folder].metrics = {"": points}
    return {step.id: step for step in steps}


def written_files(store: Store, step: StepRecord) -> list[StoredFile]:
    """List the whole files that a step left in the project."""
    if step.written or step.peak_bytes:
        return store.journals.written(step)
    # The runs of version 0.1.0 have these only in their results.
    results = store.results.made_by(store.journals.result_names(step))
    files = (file for result in results for file in result.written)
    return [e for e in files if e.digest and not (e.appended or e.path.startswith(("/", "../")))]


def headline_metrics(steps: Iterable[StepRecord]) -> dict[str, bool | float | str]:
    """Return one value for each `step.metric`: the last, or for a map the mean of its items."""
    return {
        f"{step.id}.{name}": storable(_summed_up(value))
        for step in steps
        for name, value in step_metrics(step.metrics).items()
    }


def metrics_json(steps: Iterable[StepRecord]) -> dict[str, dict[str, bool | float | str]]:
    """Return the headline metrics by step, and then by name."""
    return {
        step.id: {name[len(step.id) + 1 :]: value for name, value in found.items()}
        for step in steps
        if (found := headline_metrics([step]))
    }


def _summed_up(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if any(isinstance(each, str) for each in value):
        return ", ".join(sorted(set(map(str, value)))[:_MOST_WORDS])
    return sum(value) / len(value)


class Steps(Sequence[StepRun]):
    """A run's steps in the graph's order. They can be looked up by position or by id."""

    def __init__(self, steps: list[StepRun]) -> None:
        self._steps = steps

    @overload
    def __getitem__(self, key: int | str) -> StepRun: ...
    @overload
    def __getitem__(self, key: slice) -> Sequence[StepRun]: ...
    def __getitem__(self, key: int | str | slice) -> StepRun | Sequence[StepRun]:
        if not isinstance(key, str):
            return self._steps[key]
        for step in self._steps:
            if step.id == key:
                return step
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return any(key in (step, step.id) for step in self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return repr(self._steps)


def run_json(record: RunRecord) -> dict[str, Any]:
    """Return what can be said of a run without reading its steps."""
    return {
        "id": record.id,
        "status": record.status,
        "experiment": record.experiment,
        "pipeline": record.pipeline,
        "labels": record.labels,
        "params": _params(record),
        "started": iso_time(record.started),
        "seconds": record.finished and round(record.finished - record.started, 6),
        "counts": record.counts,
        **({"sweep": record.sweep} if record.sweep else {}),
        **({"platform": record.platform} if record.platform else {}),
        **({"survivors": record.survivors} if record.survivors else {}),
    }


def provenance_json(record: RunRecord) -> dict[str, Any] | None:
    names = ("command", "commit", "branch", "remote", "changes", "python", "libraries", "packages")
    code = record.provenance
    return {name: getattr(code, name) for name in names} if code else None


def _params(record: RunRecord) -> dict[str, Any]:
    return {
        name: serial.loads_or_none(text.encode(), object) for name, text in record.params.items()
    }


def flat_params(record: RunRecord) -> dict[str, Any]:
    """Return the parameters, with each entry of a dict or a dataclass named like `config.rate`."""
    return dict(_flattened("", _params(record)))


def _flattened(prefix: str, entries: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in entries.items():
        if isinstance(value, dict) and 0 < len(value) <= _MOST_ENTRIES:
            yield from _flattened(f"{prefix}{name}.", value)
        else:
            yield prefix + name, value


class Run:
    """A run as it was when it was read, with its parameters, steps and value."""

    def __init__(
        self,
        store: Store,
        record: RunRecord,
        steps: Sequence[StepRecord],
        *,
        is_stored: bool = False,
    ) -> None:
        """With `is_stored`, this process may have other code than the run had."""
        self._store = store
        self._record = record
        self._stored = record if is_stored else None
        self.id = record.id
        self.status: str = record.status
        self.experiment = record.experiment
        self.labels = record.labels
        self.params = _params(record)
        self.provenance = provenance_json(record)
        self.error = record.failure.message if record.failure else None
        self.steps = Steps([StepRun(store, step, self._stored) for step in steps])
        self.metrics = {step.id: step.metrics for step in self.steps if step.metrics}

    @cached_property
    def result(self) -> Any:
        """The pipeline's value, loaded on first use. None unless the run succeeded."""
        return _load(self._store, self._record.result, self._stored)

    def to_json(self) -> dict[str, Any]:
        """Return what `stepwell show --json` prints. No value is loaded."""
        record = self._record
        return {
            **run_json(record),
            "result": record.result and self._store.values.shown(record.result),
            "metrics": metrics_json(step._record for step in self.steps),
            "steps": [step.to_json() for step in self.steps],
            **({"provenance": self.provenance} if record.provenance else {}),
            **({"error": asdict(record.failure)} if record.failure else {}),
        }

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.experiment}: {self.status}>"


def read_run(store: Store, wanted: str | RunRecord) -> Run:
    """Read a run by its id, a unique prefix of that, `latest` or a label."""
    record = store.journals.find(wanted) if isinstance(wanted, str) else wanted
    return Run(store, record, list(steps_so_far(store, record).values()), is_stored=True)
