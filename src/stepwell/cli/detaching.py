"""Leaving a run's driver in the background, once the run has begun."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepwell.cli.output import say, say_json
from stepwell.model.records import RunRecord
from stepwell.reports.progress import Progress


class _Announcing(Progress):
    """Tells the waiting command the run's id, and says nothing more."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(quiet=True)
        self._descriptor = descriptor

    @contextmanager
    def showing(self, run: RunRecord) -> Iterator[None]:
        os.write(self._descriptor, f"{run.id}\n".encode())
        os.close(self._descriptor)
        yield


def detached(run: Callable[[Progress], int], as_json: bool) -> int:
    """Returns in both processes. Mistakes found before the run begins are reported as usual."""
    reader, writer = os.pipe()
    # The driver must not hold the caller's pipes, or whoever reads those would wait for its end.
    with tempfile.TemporaryFile() as output:
        driver = os.fork()
        if driver == 0:
            os.close(reader)
            os.setsid()
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), 0)
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            return run(_Announcing(writer))
        os.close(writer)
        with open(reader) as announcement:
            try:
                run_id = announcement.readline().strip()
            except KeyboardInterrupt:
                # The driver has left the terminal, and would go on with nobody knowing its id.
                os.kill(driver, signal.SIGINT)
                os.waitpid(driver, 0)
                raise
        status = 0 if run_id else os.waitstatus_to_exitcode(os.waitpid(driver, 0)[1])
        sys.stderr.buffer.write(os.pread(output.fileno(), 1 << 20, 0))
    if run_id and as_json:
        say_json({"id": run_id, "status": "running"})
    elif run_id:
        say(run_id)
        print(f"It goes on in the background: stepwell logs {run_id} --follow", file=sys.stderr)
    return status if status >= 0 else 128 - status
