"""Reports that a task process couldn't get the state of its call."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell.execute import failures
from stepwell.execute import messages as m
from stepwell.model.errors import StepwellError


@contextmanager
def failing_batch(reports: int, batch: m.BatchSpec) -> Iterator[None]:
    """An error in the block fails the batch's first task, and ends the process."""
    try:
        yield
    except StepwellError as error:
        report = m.TaskReport(batch.tasks[0].index, "failed", failure=failures.from_error(error))
        m.write_all(reports, m.frame(report))
        os._exit(0)
