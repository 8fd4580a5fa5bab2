"""Describing a batch to its task process."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from stepwell.authoring.actions import action_of
from stepwell.execute.messages import BatchSpec, TaskSpec
from stepwell.execute.monitor.attempts import circumstances
from stepwell.execute.monitor.checkpoint import Checkpoint
from stepwell.loading.program import Program
from stepwell.model.urls import without_credentials
from stepwell.model.values import DIR, Value
from stepwell.reuse.code import CodeBook
from stepwell.reuse.tasks import Task
from stepwell.store.store import Store
from stepwell.store.values import encoded_objects


def _for_task(value: Value) -> Value:
    """Without credentials, and without the lists of folders, which only the host needs."""
    if not value.parts and not value.location:
        return value
    parts = [] if value.codec == DIR else [_for_task(part) for part in value.parts]
    return replace(value, parts=parts, keys=value.keys if parts else [], location=_public(value))


def _public(value: Value) -> str:
    return without_credentials(value.location) if "://" in value.location else value.location


class SpecWriter:
    """`forks` says that task processes inherit the program, and `interactive` that one runs."""

    def __init__(
        self,
        store: Store,
        program: Program,
        book: CodeBook,
        *,
        observe: str,
        forks: bool,
        interactive: bool,
    ) -> None:
        self._store = store
        self._checkpoints = str(store.checkpoints.folder(""))
        self._program = program
        self._book = book
        self._observe = observe
        self._forks = forks
        self._interactive = interactive

    def write(
        self,
        tasks: Sequence[Task],
        attempts: Mapping[int, int],
        checkpoints: Mapping[int, Checkpoint],
        outputs: Path,
        marker: bytes,
    ) -> BatchSpec:
        """Also brings the objects that the tasks will load to this machine."""
        store, call = self._store, tasks[0].call
        node, function = call.node, call.function
        values = [*call.fixed.values(), *(task.item for task in tasks if task.item)]
        store.objects.bring(digest for value in values for digest in encoded_objects(value))
        codes = {task.code for task in tasks}
        expands = node.kind == "dynamic"
        return BatchSpec(
            expands=expands,
            callee=node.callee
            if self._forks
            else self._program.portable(node.callee, self._book, codes),
            item_parameter=next(iter(node.arguments), ""),
            fixed={name: _for_task(value) for name, value in call.fixed.items()},
            tasks=[self._task(t, attempts[t.index], checkpoints[t.index].name) for t in tasks],
            facts=call.facts,
            labels=dict(call.labels),
            root=str(self._program.root),
            store=store.volume.url(),
            salt=store.salt,
            objects_url=store.objects.base_url,
            objects=str(store.objects.folder),
            outputs=str(outputs),
            own=[str(folder) for folder in store.own],
            observe="python" if expands else node.options.observe or self._observe,
            env=[*node.options.env, *action_of(function).inherited_variables],
            code={} if expands else self._book.of_function(function, node.callee).parts,
            mentioned=[text for code in codes for text in code.mentioned],
            modules=[module for code in codes for module in code.modules],
            descriptors=[number for code in codes for number in code.descriptors],
            marker=marker,
            interactive=self._interactive,
            resources=dict(call.resources),
            seeds=node.sharing.seeds,
            watched=node.watched,
            checkpoints=self._checkpoints,
            circumstances=circumstances(call),
        )

    def _task(self, task: Task, attempt: int, checkpoint: str) -> TaskSpec:
        return TaskSpec(
            task.index,
            attempt,
            task.item and _for_task(task.item),
            self._store.volume.url(task.folder),
            task.key,
            f"{self._checkpoints}/{checkpoint}",
            task.stream,
        )
