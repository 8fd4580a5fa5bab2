"""Setting a run up, and leaving its record complete however it ends."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TypeVar

from stepwell.backends.local import machine
from stepwell.backends.local.backend import LocalBackend
from stepwell.backends.local.descriptors import affordable_slots
from stepwell.filesystems.transfers import report_transfers
from stepwell.model.errors import StepwellError
from stepwell.model.records import Failure, RunRecord
from stepwell.model.values import Value
from stepwell.reports.progress import Progress
from stepwell.reports.runs import Run
from stepwell.runner.driver import Driver
from stepwell.runner.mirroring import mirrored
from stepwell.runner.session import Session
from stepwell.runner.shared_files import keep_assembled, shared_file_warnings
from stepwell.runner.traced import TracedPipeline
from stepwell.scheduler.dispatch import Capacity
from stepwell.store.liveness import this_driver
from stepwell.store.store import Store

S = TypeVar("S", bound=Session)


@contextmanager
def prepared(
    traced: TracedPipeline,
    progress: Progress,
    new_session: Callable[[TracedPipeline, Store, Callable[[str], None]], S],
    *,
    interactive: bool,
    grace: float | None = None,
) -> Iterator[tuple[S, LocalBackend]]:
    """All that a driver needs but its journal. The fork comes before the store's threads."""
    settings = traced.settings
    backend = LocalBackend(traced.program, grace, interactive=interactive)
    with ExitStack() as stack:
        stack.callback(backend.close)
        store = stack.enter_context(closing(Store(settings.store, settings.root, create=True)))
        if store.is_new or traced.request.no_cache:
            backend.warm_up()
        session = new_session(traced, store, progress.warn)
        stack.callback(session.resolver.packer.close)
        report_transfers(progress.transfer)
        stack.callback(report_transfers, None)
        yield session, backend


def run_traced(
    traced: TracedPipeline,
    progress: Progress,
    new_session: Callable[[TracedPipeline, Store, Callable[[str], None]], Session] = Session,
) -> Run:
    settings, cores = traced.settings, machine.usable_cores()
    slots = affordable_slots(traced.request.jobs or cores)
    capacity = Capacity(slots, cores, machine.usable_memory(), machine.usable_gpus())
    with ExitStack() as stack:
        preparing = prepared(traced, progress, new_session, interactive=slots == 1)
        session, backend = stack.enter_context(preparing)
        store, record = session.store, new_record(session)
        turn = store.journals.take_over(record) if traced.request.resumes else 0
        journal = store.journals.begin(record, turn)
        store.folders.before_writing = journal.require_turn
        progress = stack.enter_context(mirrored(settings, store, record, progress))
        driver = Driver(session, journal, progress, backend, capacity)
        with progress.showing(record), closing(journal):
            _drive(driver, session, record)
        keep_assembled(session.outcomes.values(), session.root, store)
        for warning in shared_file_warnings(session.outcomes, session.wiring, session.root):
            progress.warn(warning)
        progress.conclude(record, driver.records)
    return Run(store, record, driver.records)


def new_record(session: Session) -> RunRecord:
    traced, now = session.traced, time.time()
    earlier = traced.request.resumes
    return RunRecord(
        id=session.run_id,
        status="running",
        pipeline=traced.name,
        experiment=traced.experiment,
        started=earlier.started if earlier else now,
        heartbeat=now,
        driver=this_driver(),
        labels=session.labels,
        params=traced.params,
        profile=traced.settings.profile,
        launch=traced.request.launch,
        parent=traced.request.parent,
    )


def keep_result(session: Session, record: RunRecord, result: Value) -> None:
    """Of a run that has succeeded."""
    store = session.store
    store.values.adopt(result, session.traced.literals)
    record.result = store.values.embeddable(result)
    store.checkpoints.tidy(record.id)


def _drive(driver: Driver, session: Session, record: RunRecord) -> None:
    try:
        record.status = driver.run()
        if record.status == "succeeded":
            result = session.resolver.result("", session.traced.graph.result)
            keep_result(session, record, result)
            session.store.paths.bring_all(result)
    except StepwellError as error:
        record.status, record.failure = "failed", Failure("storage", error.message, hint=error.hint)
    except BaseException:
        record.status = "interrupted"
        raise
    finally:
        record.finished = time.time()
        record.counts = dict(Counter(step.status for step in driver.records))
