"""Cancelling a run from another process."""

import time
from collections.abc import Callable
from contextlib import closing

from stepwell.config.settings import Settings
from stepwell.jobs.mailbox import tickets
from stepwell.jobs.orphans import Orphans
from stepwell.jobs.targets import ComputeTargets
from stepwell.model.errors import StepwellError
from stepwell.model.records import RunRecord
from stepwell.reports.recovery import recover
from stepwell.store.liveness import this_driver
from stepwell.store.store import Store

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 600


def cancel_run(store: Store, run: RunRecord, settings: Callable[[], Settings]) -> RunRecord:
    """A live driver is asked to do it. The jobs of a dead one are ended from here."""
    if run.status == "running" or (run.platform and run.status == "interrupted"):
        store.journals.ask_to_cancel(run)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (run := store.journals.reread(run)).status == "running":
            if time.monotonic() > deadline:
                driver = f"process {run.driver.pid} on {run.driver.machine.split()[0]}"
                raise StepwellError(
                    f"run {run.id} was asked to cancel, and still runs",
                    f"Cancel it on {run.platform}." if run.platform else f"Its driver is {driver}.",
                )
            time.sleep(_POLL_SECONDS)
    if run.status == "interrupted" or run.survivors:
        turn = 0
        if not run.platform:
            turn, run.driver = store.journals.take_over(run), this_driver()
        run.survivors = []
        if tickets(store.volume, run.id):
            with closing(ComputeTargets(settings())) as sites:
                orphans = Orphans(store.volume, run.id, sites)
                run.survivors = orphans.end_unclaimed(lambda: recover(store, run))
        run.status = "cancelled" if run.status == "interrupted" else run.status
        run.finished = run.finished or time.time()
        store.journals.begin(run, turn).close()
    return run
