"""What each kind of read would find now."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from stepwell.authoring.command import identity_variables, is_identity_variable
from stepwell.authoring.foreign import ForeignCommand
from stepwell.fingerprint.libraries import Libraries
from stepwell.model import serial
from stepwell.model.errors import StepwellError
from stepwell.model.randomness import COPIES, OBJECTS
from stepwell.model.reads import ABSENT, Read
from stepwell.model.secrecy import redact, secret_values
from stepwell.model.urls import is_url, without_credentials
from stepwell.model.values import Value
from stepwell.observe.footprint import KINDS, FileState
from stepwell.reuse.code import CodeBook
from stepwell.reuse.left_behind import LeftBehind
from stepwell.reuse.outputs import OUTPUT, file_state, is_intact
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


def _asked(ask: Callable[[str], str], url: str) -> str:
    try:
        return ask(url)
    except StepwellError:
        return _UNKNOWN


def _own_identity(task: Task) -> Mapping[str, str]:
    function, ignore = task.call.function, task.call.node.options.ignore
    if not isinstance(function, ForeignCommand):
        return {}
    ignored = {name: serial.loads(task.arguments[name].text.encode(), object) for name in ignore}
    return function.identify(task.index, ignored)


class CurrentState:
    """Reads of the machine are the same for every task, and reads of the run are not."""

    def __init__(self, root: Path, store: Store, surroundings: FileState, book: CodeBook) -> None:
        self.root = root
        self.surroundings = surroundings
        self.left_behind = LeftBehind(root)
        self.libraries = Libraries()
        self.book = book
        self._store = store
        self._secrets = secret_values()

    def holds(self, read: Read, task: Task, outputs: Collection[str] = ()) -> bool:
        if self.left_behind.missed(read.kind, read.subject):
            return False
        if read.kind in KINDS and read.kind != "env":
            return self.surroundings.holds(read, outputs)
        if read.kind == OUTPUT and not is_url(read.subject):
            function = task.call.function
            grows = isinstance(function, ForeignCommand) and function.is_log(read.subject)
            return is_intact(read.subject, read.state, self._store.digests, may_grow=grows)
        state = self.state(read.kind, read.subject, task)
        return state == read.state != _UNKNOWN

    def state(self, kind: str, subject: str, task: Task) -> str:
        match kind:
            case "library":
                return self.libraries.state(subject)
            case "module":
                return self.book.of_module(subject, task.call.node.callee).digest
            case "root":
                return digest_of(str(self.root))
            case "remote":
                return _asked(self._store.remote_files.state, subject)
            case "output" if is_url(subject):
                return _asked(self._store.remote_files.content, subject)
            case "output":
                return file_state(subject)
            case "env" if subject in task.call.vantage.env:
                value = task.call.vantage.env[subject]
                return ABSENT if value is None else self._store.conceal(value)
            case _ if kind in KINDS:
                return self.surroundings.state(kind, subject)
        return self._fit_to_store(self._of_run(kind, subject, task))

    def read(self, kind: str, subject: str, task: Task) -> Read:
        return Read(kind, subject, self.state(kind, subject, task))

    @staticmethod
    def is_of_the_run(read: Read) -> bool:
        return read.kind in ("label", "metric", "metric-step", "context", "url", "seed", "stream")

    @staticmethod
    def identifies(variable: str, task: Task) -> bool:
        """Whether a command gets the variable from the run, and not from the environment."""
        function = task.call.function
        own = function.identity if isinstance(function, ForeignCommand) else ()
        return is_identity_variable(variable) or variable in own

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
                variables = identity_variables(facts, call.labels)
                return _entry({**facts, **variables, **_own_identity(task)}, [subject])
            case "seed":
                seed = call.node.sharing.seeds.get(subject)
                return seed.digest if seed else ABSENT
            case "stream":
                is_kept = (OBJECTS if subject == COPIES else subject) in task.stream.kept
                return "the script's" if is_kept else task.stream.label
            case "url":
                data = task.data().get(subject)
                return repr(self.place_of(data)) if data else ABSENT
        return _UNKNOWN

    def _fit_to_store(self, state: str) -> str:
        if redact(state, self._secrets) != state:
            return self._store.conceal(state)
        return state if len(state) <= _READABLE_LENGTH else digest_of(state)

    def holds_secret(self, data: bytes) -> bool:
        return any(os.fsencode(secret) in data for secret in self._secrets)

    def place_of(self, data: Value) -> str:
        """Where the user has a file, relative to the root if it lies in that."""
        location = without_credentials(data.where)
        return location.removeprefix(f"{self.root}{os.sep}")
