"""The function of a job file's step."""

import os
from collections.abc import Iterator, Mapping
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from stepwell.authoring.command import check_status
from stepwell.authoring.context import TaskScope, current_task
from stepwell.authoring.data import Data, Dir
from stepwell.authoring.foreign import ForeignCommand
from stepwell.integrations.shipyard import launch, task_ids, volumes
from stepwell.integrations.shipyard.node import Node, gather
from stepwell.integrations.shipyard.quoting import fill_safely
from stepwell.integrations.shipyard.recipe import (
    CONTAINER_ROOT,
    TASK_ID,
    Circumstances,
    Recipe,
    folder_variables,
)
from stepwell.integrations.shipyard.template import parse_template
from stepwell.model.errors import StepwellError
from stepwell.model.urls import is_url
from stepwell.reuse.outputs import OUTPUT
from stepwell.store.trees import digest_of

UPSTREAM = "depends_on"


class ShipyardTask(ForeignCommand):
    """Its result is a folder of the files that it made.

    If it leaves more for the tasks after it, that is the entry `files` of a dict.
    """

    remedy = "Set `shipyard: {cache: true}` in stepwell.yaml to accept that."
    identity = identity_variables = (TASK_ID,)
    __signature__ = Signature(
        [
            Parameter("item", Parameter.POSITIONAL_OR_KEYWORD),
            Parameter("data", Parameter.VAR_KEYWORD),
        ]
    )

    def __init__(self, recipe: Recipe, given: Circumstances) -> None:
        super().__init__(given.name, recipe.description(), given.variables, given.inherited)
        self.image, self.gpus = given.image, given.gpus
        self.folders = self.local_folders = [
            *(mount.host_path for mount in recipe.mounts if mount.is_of_the_host),
            *(output.container for output in recipe.outputs if not is_url(output.container)),
        ]
        self._recipe, self._given = recipe, given

    def __reduce__(self) -> tuple[Any, ...]:
        return ShipyardTask, (self._recipe, self._given)

    def identify(self, index: int, ignored: Mapping[str, Any]) -> Mapping[str, str]:
        if (numbering := self._given.numbering) is None:
            return {TASK_ID: self._recipe.task_id}
        earlier = sum(count for (count,) in ignored.get("numbered_before", ()))
        return {TASK_ID: numbering.id_at(earlier + index)}

    def is_log(self, path: str) -> bool:
        return any(path in volumes.logs(ledger) for ledger in self._given.ledgers.values())

    def __call__(self, /, item: Any, **data: Any) -> object:  # type: ignore[override]
        scope, recipe = current_task(), self._recipe
        variables = {
            **self.variables,
            **folder_variables(CONTAINER_ROOT, recipe.folder),
            **self.identify(scope.index, data),
            "AZ_BATCH_JOB_ID": recipe.job_id,
            # Where a task runs is no part of its key, so these can't vary.
            **dict.fromkeys(("AZ_BATCH_POOL_ID", "AZ_BATCH_NODE_ID"), "stepwell"),
        }
        upstream = [
            each for name in data if name.startswith(UPSTREAM) for each in _left(data[name])
        ]
        node = Node(scope, recipe, variables)
        self._lay_out(node, upstream, item, data)
        with scope.unwatched():
            before = {volume: volumes.signatures(volume) for volume in self._given.ledgers}
        status = self._start(scope, node, item)
        changes, changed_files = self._volume_changes(scope, before)
        with scope.unwatched():
            shows_id = task_ids.shows(variables[TASK_ID], [*node.files(), *changed_files])
        if shows_id:
            scope.note("context", (TASK_ID,))
        self._upload(scope, node, status)
        check_status(status, scope)
        files, shared = node.made()
        result: dict[str, object] = {"files": Dir(gather(files, scope.folder("out")))}
        if shared:
            result["node"] = Dir(gather(shared, scope.folder("shared")))
        if recipe.keeps_folder:
            result["task"] = Dir(gather(node.whole_task(), scope.folder("task")))
        if changes := changes + sorted({each["volumes"] for each in upstream if "volumes" in each}):
            result["volumes"] = digest_of(changes)
        return result if len(result) > 1 else result["files"]

    def _lay_out(self, node: Node, upstream: list[Any], item: Any, data: dict[str, Any]) -> None:
        recipe = self._recipe
        for wanted in recipe.inputs:
            value = data[wanted.argument]
            for each in value if isinstance(value, list) else [value]:
                node.place(each if isinstance(each, Data) else each["task"], wanted)
        for folders in dict.fromkeys(each["node"] for each in upstream if "node" in each):
            node.inherit(folders)
        if recipe.blob:
            node.place_blob(item, recipe.blob.placeholders(item.name)[recipe.blob.task_filepath])

    def _start(self, scope: TaskScope, node: Node, item: Any) -> int:
        recipe, container = self._recipe, scope.container
        entrypoint = recipe.entrypoint
        if entrypoint is None:
            entrypoint = container.entrypoint if container and self.image else []
        command, names = self._command(item, entrypoint)
        texts = [command, self.template, *self.variables.values()]
        if self._given.is_repeated or task_ids.is_named(texts, node.files()):
            scope.note("context", (TASK_ID,))
        variables = {**node.variables, **names}
        if container is None:
            return launch.directly(recipe, node, command, entrypoint, variables)
        shm_size = self._given.shm_size
        return launch.in_container(
            container, recipe, node, command, entrypoint, variables, shm_size
        )

    def _command(self, item: Any, entrypoint: list[str]) -> tuple[str, dict[str, str]]:
        recipe = self._recipe
        if not recipe.is_template:
            return recipe.command, {}
        template = parse_template(recipe.command)
        if recipe.blob:
            names = template.values(**recipe.blob.placeholders(item.name))
            return fill_safely(template, names, entrypoint)
        # These values are the job file's own, and may well be several words.
        return template.joined(item[: len(template.fields)]), {}

    def _volume_changes(
        self, scope: TaskScope, before: dict[str, volumes.Signatures]
    ) -> tuple[list[Any], list[Path]]:
        """In a form that is the same on any machine, and as files."""
        changes: list[Any] = []
        files: list[Path] = []
        for volume, ledger in self._given.ledgers.items():
            with scope.unwatched():
                changed = volumes.note_changes(
                    volume, ledger, before[volume], scope.facts["run_id"]
                )
            changes += [(os.path.relpath(path, volume), digest) for path, digest in changed.items()]
            files += map(Path, changed)
        for path in files if scope.container else ():
            scope.note(OUTPUT, (str(path),))
        return changes, files

    def _upload(self, scope: TaskScope, node: Node, status: int) -> None:
        unmet = "tasksuccess" if status else "taskfailure"
        for number, output in enumerate(self._recipe.outputs):
            if output.condition == unmet:
                continue
            if files := node.to_upload(output):
                scope.publish(gather(files, scope.folder(f"upload-{number}")), output.container)
            elif files is None and not status:
                raise StepwellError(
                    f"the command made no {output.local_path}, which `output_data` names",
                    "Correct the command or `local_path`.",
                )


def _left(result: object) -> Iterator[dict[str, Any]]:
    """Of a task's result or a factory's: those that hold more than files."""
    results = result if isinstance(result, list) else [result]
    return (each for each in results if isinstance(each, dict))
