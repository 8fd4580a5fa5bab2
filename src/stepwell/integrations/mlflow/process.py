"""The mirror's process. It keeps MLflow abreast of what it hears, as fast as MLflow allows."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from textwrap import shorten
from typing import Any, BinaryIO, NoReturn, cast
from urllib.parse import quote, unquote

from stepwell.integrations.mlflow.backlog import THE_RUN, Backlog
from stepwell.integrations.mlflow.copying import Copier
from stepwell.integrations.mlflow.messages import Report, RunEnded, Start, StepChanged
from stepwell.integrations.mlflow.tracking import RefusedError, Tracking, is_server, open_tracking
from stepwell.model import serial
from stepwell.model.errors import StepwellError
from stepwell.model.secrecy import blank, secret_values
from stepwell.model.urls import scheme_of, without_credentials

_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# By scheme. The first call to a database makes its tables, and shouldn't be broken off.
_PATIENCE = {"http": 8, "https": 8, "sqlite": 600}
_OTHER_PATIENCE = 30
_TRIES = 3
_SECONDS_BETWEEN_TRIES = 0.1
_SECONDS_BETWEEN_ROUNDS = 15
_MOST_CAUSE = 300


class _Timed:
    """Stands in for a client, and knows since when it has had no answer."""

    def __init__(self) -> None:
        self.tracking: Tracking | None = None
        self.silent_since: float | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            self.silent_since = self.silent_since or time.monotonic()
            answer = getattr(self.tracking, name)(*arguments)
            self.silent_since = None
            return answer

        return call


class Mirroring:
    def __init__(self, start: Start, say: Callable[[Report], None]) -> None:
        self.backlog = Backlog(start.run)
        self._uri = usable_uri(start.tracking_uri)
        self._say = say
        self._timed = _Timed()
        self._copier = Copier(cast(Tracking, self._timed))
        self._warned = threading.Lock()
        wanted = os.environ.get(_TIMEOUT_VARIABLE, "")
        usual = _PATIENCE.get(scheme_of(self._uri), _OTHER_PATIENCE)
        self._patience = int(wanted) if wanted.isdecimal() and int(wanted) else usual

    def run(self) -> None:
        """After a fault it tries again now and then, and a last time when the run has ended."""
        while True:
            is_last = self.backlog.wait_for_work()
            fault = self._catch_up()
            if fault:
                self._warn(fault)
            if is_last:
                break
            if fault:
                self.backlog.wait_for_end(_SECONDS_BETWEEN_ROUNDS)
        if not fault:
            where = _public(self._uri).rstrip("/")
            page = f"/#/{self._copier.page}" if is_server(self._uri) else ""
            self._say(Report(f"Mirrored to MLflow: {where}{page}", is_warning=False))

    def watch(self) -> None:
        """Returns, with a warning, once MLflow has been silent for too long."""
        while not (since := self._timed.silent_since) or time.monotonic() - since < self._patience:
            time.sleep(0.05)
        self._warn(self._silence())

    def _catch_up(self) -> str:
        """Gives the fault that stopped it, or else the first refusal."""
        refused: dict[str, str] = {}
        fault = self._copy_all(refused)
        for key in refused:
            self.backlog.put_back(key)
        return fault or next(iter(refused.values()), "")

    def _copy_all(self, refused: dict[str, str]) -> str:
        faults = 0
        self._timed.silent_since = None
        while (key := self.backlog.take()) is not None:
            try:
                if self._timed.tracking is None:
                    self._timed.tracking = open_tracking(self._uri, self._patience)
                self._copy(key)
                faults = 0
            except RefusedError as error:  # it may well take the others
                refused[key], self._timed.silent_since = self._cause(error), None
                self._copier.forget()
            except Exception as error:  # MLflow's stores and plugins raise whatever they like
                self.backlog.put_back(key)
                self._copier.forget()
                faults += 1
                if faults == _TRIES:
                    self._timed.silent_since = None
                    return self._cause(error)
                time.sleep(_SECONDS_BETWEEN_TRIES)
        return ""

    def _copy(self, key: str) -> None:
        run, steps = self.backlog.run, self.backlog.steps
        if key == THE_RUN:
            self._copier.copy_run(run, [change.step for change in list(steps.values())])
        else:
            self._copier.copy_step(run, steps[key].step, steps[key].output_url)

    def _silence(self) -> str:
        return f"no answer in {self._patience} s. To wait longer, set {_TIMEOUT_VARIABLE}."

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return self._silence()
        if isinstance(error, StepwellError):
            return f"{error.message}. {error.hint}".strip()
        return shorten(_public(f"{type(error).__name__}: {error}"), _MOST_CAUSE)

    def _warn(self, cause: str) -> None:
        if self._warned.acquire(blocking=False):
            where, cause = _public(self._uri), _public(cause)
            text = f"the run isn't fully mirrored to MLflow at {where}: {cause}"
            self._say(Report(text, is_warning=True))


def _public(text: str) -> str:
    return blank(without_credentials(text), secret_values())


def usable_uri(uri: str) -> str:
    """A pasted password may hold / or #, and errors would quote its parts as a host or a path."""
    if found := re.match(r"([^/]*://)([^/:\[]*):(?!\d*/)(.*)@(.*)", uri):
        user, password = (quote(unquote(each), safe="") for each in found.group(2, 3))
        uri = f"{found[1]}{user}:{password}@{found[4]}"
    return uri.partition("#")[0] if is_server(uri) else uri  # as a browser shows it


def _listen(lines: BinaryIO, mirroring: Mirroring) -> NoReturn:
    for line in lines:
        message = serial.loads_or_none(line, cast(Any, StepChanged | RunEnded))
        if isinstance(message, StepChanged):
            mirroring.backlog.add(message)
        elif message:
            mirroring.backlog.end(message.run)
            break
    else:
        mirroring.backlog.end(None)
    mirroring.watch()
    os._exit(0)


def main() -> NoReturn:
    reports = os.dup(1)
    os.dup2(2, 1)  # for what MLflow prints

    def say(report: Report) -> None:
        with suppress(OSError):  # the driver may be gone
            os.write(reports, serial.dumps(report) + b"\n")

    lines = sys.stdin.buffer
    mirroring = Mirroring(serial.loads(lines.readline(), Start), say)
    threading.Thread(target=_listen, args=(lines, mirroring), daemon=True).start()
    mirroring.run()
    os._exit(0)
