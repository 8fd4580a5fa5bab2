"""This module turns a format's named tasks and their dependencies into a pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from stepwell.authoring.actions import action_of
from stepwell.authoring.callsite import located, standing_for
from stepwell.authoring.pipeline import Pipeline, on_exit
from stepwell.authoring.step import Step
from stepwell.backends.registry import LOCAL
from stepwell.config.settings import Settings, target_of
from stepwell.integrations.frontend.files import FileKey, refuse
from stepwell.model.names import suggest
from stepwell.model.options import Options, names


@dataclass(frozen=True)
class TaskResult:
    """This argument stands for the result of another task, or for one of its named outputs."""

    task: str
    output: str | None = None


@dataclass(frozen=True)
class PipelineInput:
    """This argument stands for a parameter of the pipeline, which `-p` can set."""

    name: str


@dataclass
class NamedTask:
    """A task of the file, which becomes one step of the same name."""

    name: str
    place: FileKey  # Messages about the step point here.
    function: Callable[..., Any]  # The step calls it. It is usually a `TaskCommand`.
    # Each is anything that a step can take, a `TaskResult` or a `PipelineInput`.
    arguments: Mapping[str, object] = field(default_factory=dict)
    after: Sequence[str] = ()  # It waits for these tasks, and doesn't take their results.
    options: Mapping[str, object] = field(default_factory=dict)  # `sw.step` takes the same.
    items: object = None  # The step is a map over this argument, unless it is None.
    is_exit: bool = False  # It runs last, whatever happened, as with `sw.on_exit`.

    def needs(self) -> list[str]:
        """Name the tasks that must come before this one."""
        given = (*self.arguments.values(), self.items)
        return [*self.after, *(each.task for each in given if isinstance(each, TaskResult))]


def build_pipeline(
    name: str,
    path: Path,
    tasks: Sequence[NamedTask],
    settings: Settings,
    inputs: Mapping[str, object] = {},
    needs_key: str = "",
    image_key: str = "image",
) -> Pipeline[..., Any]:
    """Check the tasks, and return a pipeline that calls each task as a step.

    `inputs` has the defaults of the pipeline's parameters. A task's dependencies and its image
    stand under `needs_key` and `image_key` in the file, so that a mistake can point at those.
    """
    for task in tasks:
        for given in (*task.arguments.values(), task.items):
            if isinstance(given, PipelineInput) and given.name not in inputs:
                hint = suggest(given.name, inputs, "inputs")
                raise task.place.mistake(f"the pipeline has no input '{given.name}'", hint)
        if action_of(task.function).image:
            _check_image(task, settings, task.place / image_key)
    ordered = _in_order(tasks, needs_key)

    def body(**params: object) -> None:
        results: dict[str, Any] = {}
        for task in ordered:
            with standing_for(task.place.where), located():
                results[task.name] = _call(task, results, params)

    parameters = [Parameter(key, Parameter.KEYWORD_ONLY, default=inputs[key]) for key in inputs]
    body.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    with standing_for(str(path)):
        return Pipeline(body, Options(name))


def _check_image(task: NamedTask, settings: Settings, place: FileKey) -> None:
    """Refuse a task's image if its target can't start one. Unknown tags are reported later."""
    options = Options(task.name, names(task.options.get("tags") or (), "tags"))
    name = target_of(options, settings._replace(known_tags=frozenset()), task.place.where)
    target = settings.compute[name]
    if target.backend != LOCAL and not hasattr(target, "image"):
        why = f"a {target.backend} target can't start an image; route the job to another"
        refuse([(place, why)])


def _in_order(tasks: Sequence[NamedTask], needs_key: str) -> list[NamedTask]:
    by_name: dict[str, NamedTask] = {}
    for task in tasks:
        if by_name.setdefault(task.name, task) is not task:
            raise task.place.mistake(f"two tasks have the name '{task.name}'", "Rename one.")
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(by_name, ()))
    for task in tasks:
        for name in task.needs():
            if name not in by_name:
                hint = suggest(name, by_name, "tasks")
                raise (task.place / needs_key).mistake(f"there is no task '{name}'", hint)
            sorter.add(task.name, name)
    try:
        return [by_name[name] for name in sorter.static_order()]
    except CycleError as error:
        cycle: list[str] = error.args[1][::-1]
        raise (by_name[cycle[0]].place / needs_key).mistake(
            f"tasks depend on each other: {' needs '.join(cycle)}",
            "Take one of the dependencies out.",
        ) from None


def _call(task: NamedTask, results: Mapping[str, Any], params: Mapping[str, object]) -> object:
    def value_of(given: object) -> Any:
        if isinstance(given, TaskResult):
            result = results[given.task]
            return result if given.output is None else result[given.output]
        return params[given.name] if isinstance(given, PipelineInput) else given

    options = Options().changed({**task.options, "name": task.name})
    step = Step(task.function, options, [results[name] for name in task.after])
    arguments = {name: value_of(given) for name, given in task.arguments.items()}
    if task.is_exit:
        on_exit(step, **arguments)
        return None
    return step(**arguments) if task.items is None else step.map(value_of(task.items), **arguments)
