"""Keeping what a task leaves when it ends without a result, also if its host has died."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from stepwell.execute.logbook import Logbook, all_logbooks
from stepwell.execute.messages import JOURNAL_FILE, LAST_OUTPUT_FILE
from stepwell.execute.monitor.blanking import Blanker
from stepwell.execute.monitor.output import Output
from stepwell.model.attempts import Remains
from stepwell.model.errors import StepwellError
from stepwell.model.metrics import continued, last_values
from stepwell.model.records import MetricPoint, RunRecord, StepRecord, StoredFile
from stepwell.model.secrecy import secret_values
from stepwell.reuse.tasks import Task
from stepwell.reuse.written import is_private
from stepwell.store.folders import LIVE_METRICS, item_folder
from stepwell.store.series import store_points
from stepwell.store.store import FORMAT, Store

_MARKER = re.compile(rb"\0[0-9a-f]{24}\0")  # ends a task's share of the output
_FILED = "filed"  # marks a dead batch's folder


class Left(NamedTuple):
    """What a task has left that no driver has heard of."""

    step_id: str
    remains: Remains
    output: Sequence[bytes]


def stored_files(store: Store, folder: Path) -> list[StoredFile]:
    """Copy a folder's files into the store, passing over links that lead nowhere."""
    files = []
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        status, digest = path.stat(), store.digests.digest(path)
        executable, private = bool(status.st_mode & stat.S_IXUSR), is_private(status)
        store.objects.put_file(path, digest, private=private)
        name = str(path.relative_to(folder))
        files.append(StoredFile(name, digest, status.st_size, executable, private=private))
    return files


def metrics_in(logbook: Logbook) -> list[MetricPoint]:
    with closing(Blanker(secret_values(), ())) as blanker:
        blanker.follow(logbook.journal)
        return blanker.metrics(logbook.notes("metric"))


def keep_last_output(folder: Path, output: bytes) -> None:
    """Keep what a task has printed since its host died."""
    with closing(Blanker(secret_values(), ())) as blanker, suppress(OSError):
        blanker.follow(folder / JOURNAL_FILE)
        lines: list[bytes] = []
        reader = Output(b"\0" + os.urandom(12), lambda _, text: lines.append(text), blanker.log)
        reader.feed(_MARKER.sub(b"", output))
        reader.rest()
        (folder / LAST_OUTPUT_FILE).write_bytes(b"".join(lines))


def _remains_in(store: Store, logbook: Logbook) -> Remains:
    outputs = stored_files(store, Path(logbook.output_dir))
    attempt = store.checkpoints.attempt(logbook.checkpoint)
    earlier = attempt.earlier_metrics if attempt and attempt.run_id == logbook.run_id else []
    return Remains(logbook.index, continued(earlier, metrics_in(logbook)), outputs)


def remains_of_job(store: Store, task: Task) -> Remains:
    """What can be found of a task whose job was killed."""
    run_id, step_id, index, folder = (
        task.call.facts["run_id"],
        task.call.node.id,
        task.index,
        task.folder,
    )
    with suppress(StepwellError, OSError):
        for each in reversed(all_logbooks(store.local)):
            if (each.run_id, each.step_id, each.index) == (run_id, step_id, index):
                return _remains_in(store, each) if each.has_ended() else Remains(index)
        return Remains(index, store.folders.live_metrics([folder]).get(folder, []))
    return Remains(index)


def recover_local(store: Store, run: RunRecord) -> None:
    """Add to a run whose driver has died what its tasks on this machine have left."""
    for logbook in all_logbooks(store.local):
        filed, last = Path(logbook.folder, _FILED), Path(logbook.folder, LAST_OUTPUT_FILE)
        if logbook.run_id == run.id and not filed.exists() and logbook.has_ended():
            with suppress(StepwellError, OSError):
                output = [last.read_bytes()] if last.exists() else []
                if file_remains(
                    store, run, [Left(logbook.step_id, _remains_in(store, logbook), output)]
                ):
                    filed.touch()


def file_remains(store: Store, run: RunRecord, found: Sequence[Left]) -> bool:
    """Add them to the steps that never ended. False if this user can't write to the store."""
    steps = {step.id: step for step in store.journals.steps(run)} if found else {}
    changed = {}
    try:
        for left in found:
            step = steps.get(left.step_id)
            if step and step.status == "cancelled" and _file(store, run, step, left):
                changed[step.id] = step
        if changed:
            store.journals.amend(run, list(changed.values()))
    except (StepwellError, OSError):
        return False
    return True


def _file(store: Store, run: RunRecord, step: StepRecord, left: Left) -> bool:
    """False if the step's record has it all already."""
    remains, is_map = left.remains, step.items is not None
    folder = item_folder(step.folder, remains.index) if is_map else step.folder
    item = str(remains.index) if is_map else ""
    is_written = store.folders.description(folder) is not None
    if is_written and (not remains.metrics or step.metrics.get(item) == remains.metrics):
        return False
    if remains.metrics:
        step.metrics[item] = remains.metrics
        store_points(step, store.values)
    if is_written:
        return True
    if not is_map:
        step.files = remains.outputs
    log = store.folders.read_log(folder)
    # The driver may have passed on the first pieces before it died.
    pieces = left.output
    heard = next(n for n in range(len(pieces), -1, -1) if not n or log.endswith(pieces[n - 1]))
    log += b"".join(pieces[heard:])
    described = {
        "format": FORMAT,
        "run_id": run.id,
        "step_id": step.id,
        "step_name": step.name,
        "status": step.status,
        "metrics": last_values(remains.metrics),
    }
    store.folders.write(folder, described, remains.outputs, log)
    store.volume.delete(f"{folder}/{LIVE_METRICS}")
    return True
