"""Setting a run up, and leaving its record complete however it ends."""

import math
import os
import shutil
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from stepwell.backends.local.backend import LocalBackend
from stepwell.display.progress import Progress
from stepwell.engine.driver import Driver
from stepwell.engine.runs import Run
from stepwell.engine.session import Session
from stepwell.engine.traced import Traced
from stepwell.model.errors import StepwellError
from stepwell.model.records import Failure, RunRecord
from stepwell.storage.transfers import report_transfers
from stepwell.store.liveness import this_driver
from stepwell.store.store import Store
from stepwell.worker.filing import Filer
from stepwell.worker.host import Services
from stepwell.worker.specs import SpecWriter


def usable_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for paths in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            words = " ".join(Path("/sys/fs/cgroup", path).read_text() for path in paths).split()
            quota, period = map(int, words)
        except (OSError, ValueError):
            continue
        if quota > 0:
            return max(1, min(cores or 1, math.ceil(quota / period)))
    return cores or 1


def run_traced(traced: Traced, progress: Progress) -> Run:
    settings = traced.settings
    slots = traced.request.jobs or usable_cores()
    with ExitStack() as stack:
        backend = LocalBackend(traced.program)
        stack.callback(backend.close)
        store = stack.enter_context(closing(Store(settings.store, settings.root, create=True)))
        session = Session(traced, store, progress.warn)
        stack.callback(session.resolver.packer.close)
        specs = SpecWriter(
            store,
            traced.program,
            session.book,
            observe=settings.observe,
            forks=backend.forks,
            interactive=slots == 1,
        )
        services = Services(specs, Filer(store, session.present, session.keys))
        now = time.time()
        record = RunRecord(
            session.run_id, "running", traced.name, traced.experiment, now, now, this_driver()
        )
        record.labels, record.params = session.labels, traced.params
        journal = store.journals.begin(record)
        driver = Driver(session, journal, progress, services, backend.start, slots)
        report_transfers(progress.transfer)
        stack.callback(report_transfers, None)
        with progress.showing(record):
            _drive(driver, session, record)
            journal.close()
        progress.conclude(record, driver.records)
    return Run(store, record, driver.records)


def _drive(driver: Driver, session: Session, record: RunRecord) -> None:
    store = session.store
    try:
        record.status = driver.run()
        if record.status == "succeeded":
            result = session.resolver.resolve(session.traced.graph.result)
            store.values.adopt(result, session.traced.literals)
            record.result = store.values.embeddable(result)
            shutil.rmtree(store.checkpoints(record.id), ignore_errors=True)
    except StepwellError as error:
        record.status, record.failure = "failed", Failure("storage", error.message, hint=error.hint)
    record.finished = time.time()
    record.counts = dict(Counter(step.status for step in driver.records))
