"""This module turns Kedro's nodes into steps and its datasets into their arguments.

It also does what `kedro run` would do at the end, once the run is over.
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import asdict

from stepwell.authoring.data import Data, Dir, File
from stepwell.authoring.pipeline import Pipeline
from stepwell.authoring.step import Step
from stepwell.config.settings import CONFIG_FILE, Settings
from stepwell.integrations.kedro.catalog import (
    CatalogEntry,
    is_parameter,
    saved_versions,
)
from stepwell.integrations.kedro.lookups import parameter_of
from stepwell.integrations.kedro.node import (
    NodeStep,
    data_at,
    datasets_of,
    import_classes,
    settings_of,
)
from stepwell.integrations.kedro.project import KedroProject
from stepwell.integrations.kedro.versions import bring_forward, versioned_outputs
from stepwell.model.errors import StepwellError, UsageError
from stepwell.model.names import suggest
from stepwell.model.options import Options

if TYPE_CHECKING:
    from stepwell.reports.runs import Run


def as_pipeline(project: KedroProject, settings: Settings, will_run: bool) -> Pipeline[..., Any]:
    options = _options(project, settings)
    if will_run:
        project.begin()
    _check_inputs(project)
    _note_unused_params(project)
    for node in project.pipeline.nodes:
        import_classes(project, node)

    def body(**params: object) -> object:
        builder = _StepBuilder(project)
        for node in project.pipeline.nodes:
            builder.add(node, options[node.name])
        return builder.result()

    pipeline = Pipeline(body, Options(",".join(project.choice.pipelines)))
    pipeline._where = project.registry_file
    return pipeline


def _options(project: KedroProject, settings: Settings) -> dict[str, Options]:
    """Give each node's options. A tag may route nothing, but each route needs a tagged node."""
    nodes = [node for pipeline in project.registered.values() for node in pipeline.nodes]
    tags = sorted({tag for node in nodes for tag in node.tags})
    for tag, where in settings.routes.items():
        if tag not in tags:
            raise UsageError(
                f"`compute` has the key '{tag}', and no node of the project has that tag",
                f"{suggest(tag, tags, 'tags')} Tag a node with it, or remove the key.",
                where,
            )
    nodes += project.pipeline.nodes  # Pipelines may tag one node differently, and this one decides.
    options = {node.name: Options(node.name, tuple(sorted(node.tags))) for node in nodes}
    where, section = str(settings.root / CONFIG_FILE), settings.sections.get("kedro")
    for name, given in section.nodes.items() if section else ():
        if name not in options:
            hint = suggest(name, sorted(options), "nodes")
            raise UsageError(f"`kedro.nodes` names '{name}', which isn't a node", hint, where)
        try:
            options[name] = options[name].changed(asdict(given))
        except UsageError as error:
            raise UsageError(f"'{name}': {error.message}", error.hint, where) from None
    return options


def _check_inputs(project: KedroProject) -> None:
    named = set(project.catalog)
    for name in sorted(project.pipeline.inputs()):
        if name in named or (name in project.catalog and not is_parameter(name)):
            continue  # The catalog names it, or a dataset factory matches it.
        taker = next(node.name for node in project.pipeline.nodes if name in node.inputs)
        nodes = (node for each in project.registered.values() for node in each.nodes)
        if maker := next((node.name for node in nodes if name in node.outputs), None):
            hint = f"Select '{maker}' too, which makes it, or give it an entry in the catalog."
        else:
            alike = (key for key in project.catalog if is_parameter(key) == is_parameter(name))
            hint = suggest(name, alike, "parameters" if is_parameter(name) else "datasets")
        raise UsageError(f"'{taker}' takes '{name}', which isn't in the catalog", hint)


def _note_unused_params(project: KedroProject) -> None:
    taken = {name for name in project.pipeline.inputs() if is_parameter(name)}
    taken.update(project.start_up.parameters)
    if {"parameters", ""} & taken or project.hooks.dependencies.catalog:
        return
    interpolated = getattr(project.context.config_loader, "_runtime_params_hits", ())
    used = [f"{name.removeprefix('params:')}." for name in (*taken, *interpolated)]
    for name in project.choice.params:
        if not any(each.startswith(f"{name}.") or f"{name}.".startswith(each) for each in used):
            print(f"warning: no node of this run takes the parameter '{name}'", file=sys.stderr)


class _PathAccess(NamedTuple):
    """A node reads or writes a path. Later nodes that touch the path may have to wait for it."""

    turn: int  # It counts the nodes up to this one.
    dataset: str
    path: Path
    writes: bool
    result: Any  # It is the result of the node's step.


class _StepBuilder:
    """This class calls a step for each node, in the order in which `kedro run` would run them."""

    def __init__(self, project: KedroProject) -> None:
        self._project = project
        self._needs = project.pipeline.node_dependencies
        self._results: dict[object, Any] = {}
        self._makers: dict[str, Any] = {}  # Each dataset has the result of the step that makes it.
        # These have the accesses so far to each path, and to anything below each folder.
        self._at: dict[Path, list[_PathAccess]] = defaultdict(list)
        self._below: dict[Path, list[_PathAccess]] = defaultdict(list)

    def add(self, node: Any, options: Options) -> None:
        project = self._project
        paths = {name: path for name in datasets_of(node) if (path := project.entry(name).path)}
        written = {*node.outputs, *node.confirms}
        after = [self._results[each] for each in sorted(self._needs[node])]
        # Kedro sees no link between two names for one file, but it runs a node at a time.
        after += [
            earlier.result
            for name, path in paths.items()
            for earlier in self._touching(path)
            if earlier.writes or name in written
        ]
        inputs = {name: self._input(node, name) for name in node.inputs}
        arguments = {
            name: each for name, each in inputs.items() if each is not None or is_parameter(name)
        }
        step = Step(NodeStep(project, node), options, after)
        step._where = project.registry_file
        result = self._results[node] = step(**arguments, **settings_of(project, node))
        self._makers |= dict.fromkeys(node.outputs, result)
        for name, path in paths.items():
            access = _PathAccess(len(self._results), name, path, name in written, result)
            self._at[path].append(access)
            for folder in path.parents:
                self._below[folder].append(access)

    def result(self) -> dict[str, object] | None:
        """Return the outputs that no node takes, unless they lie outside the project."""
        entries = {name: self._project.entry(name) for name in self._project.pipeline.outputs()}
        return {
            name: self._makers[name][name]
            for name, entry in sorted(entries.items())
            if entry.in_memory or self._project.holds(entry)
        } or None

    def _input(self, node: Any, name: str) -> object:
        """Give the argument for a node's input, or None if the dataset must load it by itself."""
        if is_parameter(name):
            return parameter_of(node, name, self._project.catalog)
        entry = self._project.entry(name)
        pinned = entry.settings.get("load_version")
        if name in self._makers and not pinned:
            return self._makers[name][name]
        if entry.path is None or not self._project.holds(entry):
            twins = (each for each in self._makers if each.split("@")[0] == name.split("@")[0])
            return next((self._makers[each][each] for each in twins if not pinned), None)
        writers = [each for each in self._touching(entry.path) if each.writes]
        if writers and not pinned:
            return self._written(entry, entry.path, writers[-1])
        return _on_disk(entry.path, entry.versioned, pinned)

    def _written(self, entry: CatalogEntry, path: Path, writer: _PathAccess) -> object:
        """Give data that an earlier node writes under another name. It may not exist yet."""
        other = self._project.entry(writer.dataset)
        is_same = (other.path, other.versioned) == (path, entry.versioned)
        if is_same and other.hands_on_its_file and writer.dataset in self._makers:
            return writer.result[writer.dataset]
        if entry.versioned or other.versioned:
            return None
        is_folder = path in writer.path.parents or entry.is_folder
        return Dir(path) if is_folder else File(path) if path.suffix else None

    def _touching(self, path: Path) -> list[_PathAccess]:
        around = (access for each in (path, *path.parents) for access in self._at[each])
        return sorted([*around, *self._below[path]], key=lambda access: access.turn)


def _on_disk(path: Path, versioned: bool, version: object) -> Data | None:
    """Give the data at a path. What isn't there is left for the dataset to miss, under watch."""
    if versioned:
        found = [path / str(version) / path.name] if version else saved_versions(path)
        return data_at(found[-1]) if found else None
    return data_at(path)


def conclude(project: KedroProject, run: "Run") -> None:
    """Bring versioned datasets up to date, call the last hooks and close the session."""
    bring_forward(versioned_outputs(project), run)
    hook = project.hook_manager.hook
    if run.status != "succeeded":
        causes = "; ".join(f"{step.id}: {step.error}" for step in run.steps if step.error)
        error = StepwellError(causes or f"the run ended as {run.status}")
        hook.on_pipeline_error(error=error, **project.about_the_run)
    elif hook.after_pipeline_run.get_hookimpls():
        hook.after_pipeline_run(run_result=_outputs(project, run), **project.about_the_run)
    project.session.close()


def _outputs(project: KedroProject, run: "Run") -> dict[str, Any]:
    """Return the datasets that no node takes, with those in memory filled."""
    steps, outputs = {step.name: step for step in run.steps}, {}
    free = project.pipeline.outputs()
    for node in project.pipeline.nodes:
        for name in free.intersection(node.outputs) if node.name in steps else ():
            outputs[name] = project.catalog.get(name, fallback_to_runtime_pattern=True)
            if project.entry(name).in_memory and steps[node.name].result[name] is not None:
                outputs[name].save(steps[node.name].result[name])
    return outputs
