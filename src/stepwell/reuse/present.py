"""What each kind of read would find now."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from stepwell.authoring.command import identity_variables
from stepwell.fingerprint.libraries import Libraries
from stepwell.model.errors import StepwellError
from stepwell.model.reads import ABSENT, Read
from stepwell.model.secrecy import redact, secret_values
from stepwell.model.urls import without_credentials
from stepwell.model.values import Value
from stepwell.observe.footprint import KINDS, Surroundings
from stepwell.reuse.code import CodeBook
from stepwell.reuse.tasks import Task
from stepwell.store.store import Store
from stepwell.store.trees import digest_of

_READABLE_LENGTH = 80
_UNKNOWN = "unknown"


def _entry(entries: object, path: list[str]) -> str:
    for key in path:
        if not isinstance(entries, Mapping) or key not in entries:
            return ABSENT
        entries = entries[key]
    return repr(entries)


class Present:
    """Reads of the machine are the same for every task, and reads of the run are not."""

    def __init__(
        self, root: Path, store: Store, surroundings: Surroundings, book: CodeBook
    ) -> None:
        self.root = root
        self.surroundings = surroundings
        self.libraries = Libraries()
        self.book = book
        self._store = store
        self._secrets = secret_values()

    def holds(self, read: Read, task: Task, outputs: Collection[str] = ()) -> bool:
        if read.kind in KINDS and read.kind != "env":
            return self.surroundings.holds(read, outputs)
        state = self.state(read.kind, read.subject, task)
        return state == read.state != _UNKNOWN

    def state(self, kind: str, subject: str, task: Task) -> str:
        match kind:
            case "library":
                return self.libraries.state(subject)
            case "module":
                return self.book.of_module(subject).digest
            case "root":
                return digest_of(str(self.root))
            case "remote":
                return self._remote(subject)
            case "env" if subject in task.call.vantage.env:
                return self._store.conceal(task.call.vantage.env[subject])
            case _ if kind in KINDS:
                return self.surroundings.state(kind, subject)
        return self._fit_to_store(self._of_run(kind, subject, task))

    def read(self, kind: str, subject: str, task: Task) -> Read:
        return Read(kind, subject, self.state(kind, subject, task))

    @staticmethod
    def is_of_the_run(read: Read) -> bool:
        return read.kind in ("label", "metric", "metric-step", "context", "url")

    def _of_run(self, kind: str, subject: str, task: Task) -> str:
        call = task.call
        match kind:
            case "label":
                return _entry(dict(sorted(call.labels.items())), [subject] if subject else [])
            case "metric":
                return _entry(call.metrics(), subject.split("/", 1) if subject else [])
            case "metric-step":
                return "present" if subject in call.metrics() else ABSENT
            case "context":
                facts = {**call.facts, "output_url": self._store.volume.url(task.folder)}
                return _entry({**facts, **identity_variables(facts, call.labels)}, [subject])
            case "url":
                data = task.data().get(subject)
                return repr(self.place_of(data)) if data else ABSENT
        return _UNKNOWN

    def _fit_to_store(self, state: str) -> str:
        if redact(state, self._secrets) != state:
            return self._store.conceal(state)
        return state if len(state) <= _READABLE_LENGTH else digest_of(state)

    def place_of(self, data: Value) -> str:
        """Where the user has a file, relative to the root if it lies in that."""
        location = without_credentials(data.origin or data.location)
        return location.removeprefix(f"{self.root}{os.sep}")

    def _remote(self, url: str) -> str:
        try:
            return self._store.remote_files.state(url)
        except StepwellError:
            return _UNKNOWN
