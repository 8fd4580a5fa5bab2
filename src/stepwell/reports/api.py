"""`sw.get_run` and `sw.runs` find stored runs, from any folder and without their project."""

import atexit
import os
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, overload

from stepwell.authoring.context import current_task
from stepwell.config.settings import Settings, find_runs_root, load_settings
from stepwell.libraries.frames import data_frame
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest
from stepwell.model.reads import STORED_RUN
from stepwell.model.records import RunStatus
from stepwell.reports.runs import Run, read_run
from stepwell.reports.search import IndexedRun, RunQuery, find_runs
from stepwell.store.store import Store

# Without a store's name, the one is meant in which `sw.run` last ran.
_last_store: tuple[str, Path] | None = None


def remember_store(settings: Settings) -> None:
    global _last_store
    _last_store = settings.store, settings.root


class Runs(Sequence[Run]):
    """These are the runs that `sw.runs` has found. Each is read whole when it is first used."""

    def __init__(self, store: Store, entries: Sequence[IndexedRun]) -> None:
        self._store, self._entries = store, entries
        self._run = cache(lambda position: read_run(store, entries[position].run))

    @overload
    def __getitem__(self, position: int) -> Run: ...
    @overload
    def __getitem__(self, position: slice) -> "Runs": ...
    def __getitem__(self, position: int | slice) -> "Run | Runs":
        if isinstance(position, slice):
            return Runs(self._store, self._entries[position])
        return self._run(range(len(self))[position])

    def __len__(self) -> int:
        return len(self._entries)

    def to_frame(self) -> Any:
        """Give a DataFrame with a row for each run, and columns such as `metrics.train.mse`."""
        return data_frame([entry.row() for entry in self._entries])

    def __repr__(self) -> str:
        return f"<Runs: {', '.join(entry.run.id for entry in self._entries) or 'none'}>"


def _opened(store: "str | os.PathLike[str] | None", profile: str | None, subject: str) -> Store:
    task = current_task()
    if store is None and profile is None and (task.store or _last_store):
        where, root = (task.store, Path.cwd()) if task.store or not _last_store else _last_store
    else:
        root = find_runs_root(Path.cwd())
        where = load_settings(root, profile, store).store
    opened = Store(where, root, create=False)
    opener = os.getpid()  # A server's forks end while it goes on.
    atexit.register(lambda: opened.close() if os.getpid() == opener else None)
    task.note(STORED_RUN.name, (subject,))
    return opened


def _texts(labels: Mapping[str, object] | None) -> dict[str, str]:
    return {str(key): str(value) for key, value in (labels or {}).items()}


def get_run(
    run_id: str = "latest",
    *,
    labels: Mapping[str, object] | None = None,
    store: "str | os.PathLike[str] | None" = None,
    profile: str | None = None,
) -> Run:
    """Find a run by its id, a unique prefix of that or `latest`, or the newest with `labels`."""
    if labels and run_id != "latest":
        raise UsageError("sw.get_run got both a run's id and labels", "Give one of them.")
    opened = _opened(store, profile, "with some labels" if labels else run_id)
    found = read_run(opened, opened.journals.labelled(_texts(labels)) if labels else run_id)
    if found.id == current_task().facts["run_id"]:
        found.status = current_task().facts["status"]
    return found


def runs(
    *,
    experiment: str | None = None,
    labels: Mapping[str, object] | None = None,
    status: str | None = None,
    where: str | Sequence[str] = (),
    sort: str = "",
    limit: int | None = None,
    store: "str | os.PathLike[str] | None" = None,
    profile: str | None = None,
) -> Runs:
    """List runs, newest first. The keywords mean what the options of `stepwell runs` do."""
    if status not in (None, *(statuses := typing.get_args(RunStatus))):
        raise UsageError(
            f"no run has the status '{status}'", suggest(status or "", statuses, "statuses")
        )
    terms = where if isinstance(where, str) else " ".join(where)
    opened = _opened(store, profile, "list")
    query = RunQuery(experiment, _texts(labels), status, terms, sort)
    return Runs(opened, find_runs(opened, query, limit or None))
