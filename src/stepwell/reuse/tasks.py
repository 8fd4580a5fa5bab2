"""A task: one call of a step with known arguments, and so a key."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, field

from stepwell.model.graph import Node
from stepwell.model.randomness import Stream
from stepwell.model.records import Input
from stepwell.model.secrecy import blank
from stepwell.model.values import JSON, Value
from stepwell.reuse.code import Code, CodeBook
from stepwell.reuse.visibility import TargetVisibility
from stepwell.store import trees
from stepwell.store.folders import item_folder

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# The version of the reuse rules. Raise it whenever a fix makes earlier results doubtful.
RULES = 2


class Call(Struct):
    """What the tasks of one step share."""

    node: Node
    function: Callable[..., Any]
    fixed: dict[str, Value]
    facts: dict[str, str]  # run_id, step_id, step_name, experiment, status
    labels: Mapping[str, str]
    metrics: Callable[[], Mapping[str, Mapping[str, object]]]
    folder: str
    forced: str = ""  # the flag that makes it run this time
    resumed: bool = False
    resources: Mapping[str, float] = {}
    vantage: TargetVisibility = field(default_factory=TargetVisibility)


class Task(Struct):
    call: Call
    index: int
    item: Value | None
    arguments: dict[str, Value]
    code: Code
    key: str
    repeat: str = ""  # tells it from the equal tasks of its run
    stream: Stream = field(default_factory=Stream)

    @property
    def folder(self) -> str:
        return self.call.folder if self.item is None else item_folder(self.call.folder, self.index)

    def keyed(self) -> dict[str, Value]:
        return _keyed(self.call, self.arguments)

    def data(self) -> dict[str, Value]:
        """The files and folders among the arguments, by their places."""
        return places(self.arguments)


def places(arguments: Mapping[str, Value]) -> dict[str, Value]:
    return {
        f"{name}[{number}]" if number else name: data
        for name, value in arguments.items()
        for number, data in enumerate(value.data())
    }


def _keyed(call: Call, arguments: dict[str, Value]) -> dict[str, Value]:
    ignored = call.node.options.ignore
    return {n: v for n, v in arguments.items() if n not in ignored} if ignored else arguments


class Keys:
    def __init__(self, book: CodeBook, secrets: list[str], conceal: Callable[[str], str]) -> None:
        self._book = book
        self._secrets = secrets
        self._conceal = conceal

    def task(self, call: Call, index: int = 0, item: Value | None = None, repeat: str = "") -> Task:
        arguments = call.fixed
        if item is not None:
            arguments = {next(iter(call.node.arguments)): item, **arguments}
        names = {name for value in _keyed(call, arguments).values() for name in value.definitions}
        code = self._book.of_task(call.function, tuple(sorted(names)), call.node.callee)
        task = Task(call, index, item, arguments, code, "", repeat)
        task.key = self.key(task)
        return task

    def key(
        self, task: Task, arguments: Mapping[str, Value] | None = None, repeat: str = ""
    ) -> str:
        """The task's key, or the one that it would have with other arguments or another repeat."""
        digests = [(name, self.digest(v)) for name, v in (arguments or task.keyed()).items()]
        image, code = task.call.vantage.image, task.code.digest
        return trees.digest_of(RULES, PYTHON, image, code, digests, repeat or task.repeat)

    def repeat(self, task: Task, repeat: str) -> None:
        """Make the task a repeat of an equal one, with a result of its own."""
        task.repeat = repeat
        task.key = self.key(task)

    def digest(self, value: Value) -> str:
        """A quick digest of a weak secret could be reversed by trying candidates."""
        text = value.text if value.codec == JSON else ""
        slow = sorted(self._conceal(secret) for secret in self._secrets if secret in text)
        return trees.digest_of(value.digest, slow) if slow else value.digest

    def inputs(self, arguments: Mapping[str, Value]) -> dict[str, Input]:
        return {
            name: Input(self.digest(value), self.summary(value, name))
            for name, value in arguments.items()
        }

    def summary(self, value: Value, name: str = "") -> str:
        return blank(trees.summary(value), self._secrets, name if value.codec == JSON else "")
