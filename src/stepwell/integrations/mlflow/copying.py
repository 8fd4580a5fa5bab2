"""Making MLflow hold a run, whatever it already has of it."""

from collections.abc import Sequence
from contextlib import suppress
from zlib import crc32

from msgspec.structs import replace

from stepwell.integrations.mlflow import entries
from stepwell.integrations.mlflow.entries import OURS, RUN_TAG, STEP_TAG, Entry
from stepwell.integrations.mlflow.fitting import fit_text
from stepwell.integrations.mlflow.tracking import Held, Point, RefusedError, Tracking
from stepwell.model.errors import StepwellError
from stepwell.model.records import RunRecord, StepRecord

# Set with a step's last batch, so it also says that none is missing.
_METRICS_TAG = f"{OURS}metrics_checksum"
_PARENT = ""
# A batch may have 1,000 entries, of which 100 parameters and 100 tags, and 1 MB.
_POINTS_IN_A_BATCH = 900
_TEXTS_IN_A_BATCH = 10


class Copier:
    def __init__(self, tracking: Tracking) -> None:
        self._tracking = tracking
        self._experiment: str | None = None
        self._held: dict[str, Held] = {}

    @property
    def page(self) -> str:
        return f"experiments/{self._experiment}/runs/{self._held[_PARENT].id}"

    def forget(self) -> None:
        """After a fault, only MLflow knows what has arrived."""
        self._experiment = None

    def copy_run(self, run: RunRecord, steps: Sequence[StepRecord]) -> None:
        self._look(run)
        entry = entries.run_entry(run, steps)
        if held := self._held.get(_PARENT):
            if any(entry.params.get(name) != text for name, text in held.params.items()):
                self._discard(_PARENT)  # a parameter can't be changed
            else:
                known = {(key, repr(value)) for key, value in held.metrics.items()}
                fresh = [p for p in entry.points if (p.key, repr(p.value)) not in known]
                entry = entry._replace(points=fresh)
        self._put(_PARENT, entry)

    def copy_step(self, run: RunRecord, step: StepRecord, output_url: str) -> None:
        self._look(run)
        if _PARENT not in self._held:
            with suppress(RefusedError):  # it is there all the same, and has its own turn
                self.copy_run(replace(run, status="running"), [])
        entry = entries.step_entry(run, step, output_url, self._held[_PARENT].id)
        if entry.points:
            values = [(point.key, point.value, point.step) for point in entry.points]
            entry.tags[_METRICS_TAG] = f"{crc32(repr(values).encode()):08x}"
        key = entry.tags[STEP_TAG]
        if (held := self._held.get(key)) and held.metrics:
            if entry.points and held.tags.get(_METRICS_TAG) == entry.tags[_METRICS_TAG]:
                entry = entry._replace(points=[])
            else:
                self._discard(key)  # a series can't be taken back
        self._put(key, entry)

    def _look(self, run: RunRecord) -> None:
        if self._experiment is None:
            experiment = self._experiment_named(fit_text(run.experiment, 256))
            self._held = {}
            for held in self._tracking.find_runs(experiment, RUN_TAG, run.id):
                # There are two if a request that was given up on was carried out after all.
                if self._held.setdefault(held.tags.get(STEP_TAG, _PARENT), held) is not held:
                    self._tracking.delete_run(held.id)
            self._experiment = experiment

    def _experiment_named(self, name: str) -> str:
        found = self._tracking.find_experiment(name)
        if found is None:
            try:
                return self._tracking.create_experiment(name)
            except Exception:  # another run may have just made it
                if (found := self._tracking.find_experiment(name)) is None:
                    raise
        if found.is_deleted:
            raise StepwellError(
                f"its experiment '{name}' is deleted",
                f"Restore it with `mlflow experiments restore -x {found.id}`,"
                " or name another with --experiment.",
            )
        return found.id

    def _discard(self, key: str) -> None:
        self._tracking.delete_run(self._held.pop(key).id)

    def _put(self, key: str, entry: Entry) -> None:
        assert self._experiment is not None
        held = self._held.get(key)
        if held is None:
            first = {k: text for k, text in entry.tags.items() if k != _METRICS_TAG}
            created = self._tracking.create_run(self._experiment, entry.name, entry.started, first)
            held = self._held[key] = Held(created, "RUNNING", {}, first, {})
        params = {k: text for k, text in entry.params.items() if k not in held.params}
        tags = {k: text for k, text in entry.tags.items() if held.tags.get(k) != text}
        try:
            self._log(held.id, entry.points, list(params.items()), list(tags.items()))
        except RefusedError:  # it mustn't stand as running for ever
            self._tracking.set_status(held.id, entry.status, entry.ended)
            raise
        for name in held.tags.keys() - entry.tags.keys():
            if name.startswith(OURS):
                self._tracking.delete_tag(held.id, name)
        if entry.status != held.status:
            self._tracking.set_status(held.id, entry.status, entry.ended)
        metrics = held.metrics | {point.key: point.value for point in entry.points}
        self._held[key] = Held(held.id, entry.status, entry.params, entry.tags, metrics)

    def _log(
        self,
        run: str,
        points: list[Point],
        params: list[tuple[str, str]],
        tags: list[tuple[str, str]],
    ) -> None:
        while len(points) > _POINTS_IN_A_BATCH:
            self._tracking.log(run, points[:_POINTS_IN_A_BATCH], {}, {})
            points = points[_POINTS_IN_A_BATCH:]
        while points or params or tags:
            some = slice(_TEXTS_IN_A_BATCH)
            self._tracking.log(run, points, dict(params[some]), dict(tags[some]))
            points, params, tags = [], params[_TEXTS_IN_A_BATCH:], tags[_TEXTS_IN_A_BATCH:]
