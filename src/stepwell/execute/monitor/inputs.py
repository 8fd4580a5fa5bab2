"""The host's answers to a task process that wants data."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stepwell.execute.messages import JOURNAL_FILE, Fetch, Metrics, frame, write_all
from stepwell.execute.monitor.copies import Copies, Copy
from stepwell.execute.monitor.neighbours import Neighbours, is_of_the_project, shipped_path
from stepwell.model.effects import Effects
from stepwell.model.errors import StepwellError, StorageError
from stepwell.model.reads import Read
from stepwell.model.urls import is_url, without_credentials
from stepwell.model.values import ARGUMENT, DIR, PATHS, SOURCE_DIR, SOURCE_FILE, Value
from stepwell.reuse.current import CurrentState
from stepwell.reuse.tasks import Task
from stepwell.store import trees
from stepwell.store.encoding.paths import token_of
from stepwell.store.store import Store

_FEW_FILES = 16


def remote_value(store: Store, url: str, is_folder: bool) -> tuple[Value, Read]:
    """Remote data that isn't an argument, and the read that stands for it."""
    remote = store.remote_files
    value = remote.folder(url) if is_folder else remote.files([url])[0]
    subject = without_credentials(url).removesuffix("/") + ("/" if is_folder else "")
    return value, Read("remote", subject, value.digest)


class InputFetcher:
    """Serves the tasks of one batch."""

    def __init__(
        self, store: Store, folder: Path, tasks: Mapping[int, Task], present: CurrentState
    ) -> None:
        self._root = present.root
        self._neighbours = Neighbours(folder / JOURNAL_FILE, present.root, present.left_behind)
        self._store = store
        self._copies = Copies(store, folder)
        self._tasks = tasks
        self._given: dict[int, dict[str, Copy]] = defaultdict(dict)  # by task and place
        self._manifests: dict[str, Value] = {}
        self.reads: dict[int, list[Read]] = defaultdict(list)
        self.opened: dict[int, list[Value]] = defaultdict(list)
        self._data: dict[int, dict[str, Value]] = {}

    def answer(self, request: Fetch | Metrics, reply: int) -> None:
        """In the background, so that output and time limits are still attended to."""
        threading.Thread(target=self._answer, args=(request, reply), daemon=True).start()

    def _answer(self, request: Fetch | Metrics, reply: int) -> None:
        answer: object
        try:
            answer = self._fetch(request) if isinstance(request, Fetch) else self._metrics()
        except StepwellError as error:
            answer = error
        except OSError as error:
            answer = StorageError(f"can't make a local copy: {error}", "Check the free space.")
        try:
            with suppress(BrokenPipeError):
                write_all(reply, frame(answer))
        finally:
            os.close(reply)

    def _metrics(self) -> dict[str, dict[str, object]]:
        call = next(iter(self._tasks.values())).call
        return {step: dict(metrics) for step, metrics in call.metrics().items()}

    def _fetch(self, request: Fetch) -> Path:
        if request.source:
            from stepwell.execute.monitor.publishing import publish

            self.reads[request.task] += publish(self._store, Path(request.source), request.url)
            return Path(request.source)
        if request.url:
            value, read = remote_value(self._store, request.url, request.is_folder)
            self.reads[request.task].append(read)
        else:
            value = self.data_of(request.task)[request.place]
            self.opened[request.task].append(value)
            if is_of_the_project(value) and (path := shipped_path(value, self._root, self._store)):
                return path
        is_for_paths = request.place.startswith("/")
        copy = self._copies.take(value, request.place, request.task, lasting=is_for_paths)
        self._given[request.task][request.place] = copy
        return copy.path

    def check_neighbours(self, index: int) -> None:
        """Refuse a job's task that has missed something beside its private copies."""
        if given := self._given.get(index):
            data = self.data_of(index)
            copies = [(data[place], copy.path) for place, copy in given.items() if place]
            self.reads[index] += self._neighbours.check(copies)

    def data_of(self, index: int) -> dict[str, Value]:
        """A task's files and folders by their places, and what its paths lead into by token."""
        if index not in self._data:
            task = self._tasks[index]
            values = (part for value in task.arguments.values() for part in value.walk())
            anchors = (each for part in values if part.codec == PATHS for each in part.parts[1:])
            self._data[index] = task.data() | {token_of(each): each for each in anchors}
        return self._data[index]

    def with_data(self, value: Value, task: Task, store: Callable[[Value], Value]) -> Value:
        """A task's result, with the data that its paths lead into. `store` stores data in it."""
        if not value.parts:
            return store(value)

        def settled(part: Value) -> Value | None:
            if part.codec != PATHS:
                return None
            anchors = (self._anchor(each, task) for each in part.parts[1:])
            return replace(part, parts=[part.parts[0], *anchors])

        def compact(part: Value) -> Value | None:
            if part.codec != PATHS:
                return None
            return replace(part, parts=[part.parts[0], *map(self._compact, part.parts[1:])])

        return trees.rebuilt(store(trees.rebuilt(value, settled, "")), compact, "")

    def _anchor(self, anchor: Value, task: Task) -> Value:
        if anchor.codec != ARGUMENT:
            return anchor
        data = self.data_of(task.index)[anchor.location]
        given = self._given[task.index]
        copy = given.get(anchor.location) or given.get(token_of(data))
        place = without_credentials(data.where)
        if copy and not copy.is_intact(anchor.keys, thorough=len(self._tasks) == 1):
            codec = SOURCE_DIR if copy.path.is_dir() else SOURCE_FILE
            return (
                Value(codec, location=str(copy.path), place=place) if copy.path.exists() else data
            )
        # A URL with credentials can't be stored, and the snapshot then stores the content.
        return (
            replace(anchor, place=place, keys=[])
            if is_url(data.location) and place != data.location
            else data
        )

    def _compact(self, data: Value) -> Value:
        """Each of many items may have a path into one large folder, so its list is kept apart."""
        if data.codec != DIR or len(data.parts) <= _FEW_FILES:
            return data
        if data.digest not in self._manifests:
            self._manifests[data.digest] = self._store.values.manifest(data)
        manifest = self._manifests[data.digest]
        return replace(manifest, name=data.name, place=without_credentials(data.where))

    def with_edits(self, effects: Effects | None, task: Task) -> Effects | None:
        """A task's effects, with the arguments whose files it has edited in its private copies."""
        for place, copy in self._given.get(task.index, {}).items():
            names = (name for name in task.call.node.watched if _is_in(place, name, task))
            for name in names if place else ():
                if copy.path.exists() and not copy.is_intact((), thorough=len(self._tasks) == 1):
                    effects = effects or Effects()
                    effects.changed.setdefault(name, [])
        return effects


def _is_in(place: str, name: str, task: Task) -> bool:
    if not place.startswith("/"):
        return place.partition("[")[0] == name
    parts = task.arguments[name].walk() if name in task.arguments else ()
    return any(token_of(each) == place for p in parts if p.codec == PATHS for each in p.parts[1:])
