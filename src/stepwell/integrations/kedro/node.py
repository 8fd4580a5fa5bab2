"""This module makes a step of one Kedro node: it says what counts in its key, and runs it."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from stepwell.authoring.context import context, current_task
from stepwell.authoring.data import Data, Dir, File
from stepwell.fingerprint.code.objects import Composite, Ingredient
from stepwell.fingerprint.values.digest import digest_value
from stepwell.integrations.kedro.catalog import (
    CREDENTIALS_VARIABLE,
    CatalogEntry,
    config_of,
    innermost,
    is_parameter,
)
from stepwell.integrations.kedro.project import KedroProject, RunChoice
from stepwell.model import serial
from stepwell.model.errors import StepwellError, UnhashableError
from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.recorder import recorder

# The arguments that hold the settings of catalog entries start with this.
_SETTING = "catalog:"


def datasets_of(node: Any) -> list[str]:
    names = dict.fromkeys([*node.inputs, *node.outputs, *node.confirms])
    return [name for name in names if not is_parameter(name)]


def import_classes(project: KedroProject, node: Any) -> None:
    """Import the classes of a node's datasets, while what imports read is still being watched."""
    for name in datasets_of(node):
        project.entry(name)


def settings_of(project: KedroProject, node: Any) -> dict[str, object]:
    """Give a node's catalog entries as arguments, so that a reason can say what changed."""
    return {
        f"{_SETTING}{name}.{key}": value
        for name in datasets_of(node)
        for key, value in project.entry(name).settings.items()
    }


class NodeStep(Composite):
    """The function of a node's step, which has Kedro run the node with its hooks.

    Its arguments are named after the node's inputs, and its result is a dict of the outputs.
    """

    def __init__(self, project: KedroProject, node: Any) -> None:
        self._project = project
        self._node = node

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_another_process, (serial.dumps(self._project.choice), self._node.name)

    def function(self) -> Callable[..., Any]:
        found: Callable[..., Any] = self._node.func
        return found

    def set_up(self) -> list[Callable[..., Any]]:
        return self._project.hooks.before_the_nodes()

    def ingredients(self) -> Iterator[Ingredient]:
        project, node, dependencies = self._project, self._node, self._project.hooks.dependencies
        catalog = project.catalog
        kinds = [type(node), *(k for k in type(catalog).__mro__ if "load" in vars(k))]
        if type(catalog).__module__ != "abc":  # Kedro makes its default one on the spot.
            kinds.append(type(catalog))
        wiring = node._inputs, node._outputs, node.confirms
        yield Ingredient("kedro", "node", (kinds, wiring, dependencies.name and node.name))
        yield from dependencies.ingredients
        if dependencies.tags:
            yield Ingredient("kedro", "node.tags", sorted(node.tags))
        if project.library_settings:
            yield Ingredient("kedro", "library_options", project.library_settings)
        for name, value in project.other_configuration.items():
            yield Ingredient("kedro", f"conf.{name}", value, secret=True)
        for name, value in project.start_up.read.items():
            yield Ingredient("kedro", f"start_up.{name}", value, secret=True)
        if dependencies.catalog:
            yield Ingredient("kedro", "catalog", project.whole_catalog, secret=True)
        for name in datasets_of(node):
            entry = project.entry(name)
            yield Ingredient("kedro", f"catalog.{name}.type", (entry.classes, entry.libraries))
            for key, value in entry.private.items():
                yield Ingredient("kedro", f"catalog.{name}.{key}", value, entry.has_secret)
            if dependencies.metadata and entry.metadata:
                yield Ingredient("kedro", f"catalog.{name}.metadata", entry.metadata)

    def __call__(self, /, **arguments: Any) -> dict[str, object]:
        from kedro.io import DatasetError
        from kedro.runner.task import Task

        project, node = self._project, self._node
        self._check_settings(arguments)
        os.chdir(project.path)
        catalog = NodeCatalog(project, node)
        try:
            catalog.receive({name: arguments[name] for name in node.inputs if name in arguments})
            Task(node, project.catalog, False, project.hook_manager, project.run_id).execute()
        except DatasetError as error:
            entries = map(project.entry, datasets_of(node))
            for name in filter(None, (each.lacking_credentials for each in entries)):
                error.add_note(
                    f"Credentials files aren't shipped, and this job lacks '{name}'. "
                    f"Give its target the variable {CREDENTIALS_VARIABLE}."
                )
            raise
        return {} if _is_further_rank() else catalog.results()

    def _check_settings(self, arguments: dict[str, Any]) -> None:
        """Refuse catalog entries that differ from the driver's, since the key holds those."""
        given = {name: each for name, each in arguments.items() if name.startswith(_SETTING)}
        found = settings_of(self._project, self._node)
        for name in sorted({*given, *found}):
            if given.get(name) != found.get(name):
                raise StepwellError(
                    f"{name} is {found.get(name)!r} on this target, "
                    f"and {given.get(name)!r} where the run began",
                    "If it comes from a file that git ignores, ship that: add a line such as "
                    "`!conf/local/catalog.yml` to .stepwellignore.",
                )


def _is_further_rank() -> bool:
    return bool(current_task().node_rank) or not current_task().is_first_rank


def _in_another_process(choice: bytes, name: str) -> NodeStep:
    project = _reopened(choice)
    node = next(node for node in project.pipeline.nodes if node.name == name)
    import_classes(project, node)
    return NodeStep(project, node)


@cache
def _reopened(choice: bytes) -> KedroProject:
    project = KedroProject(serial.loads(choice, RunChoice), is_reopened=True)
    project.begin()  # Nodes and their hooks may rely on what it sets up.
    return project


class NodeCatalog:
    """This class puts a step's arguments into the catalog, and takes its result out again.

    It lives in the task's process, and so may change the catalog at will.
    """

    def __init__(self, project: KedroProject, node: Any) -> None:
        self._project = project
        self._node = node
        self._saved: dict[str, list[str]] = {}  # It has the digests of what went elsewhere.

    def receive(self, inputs: Mapping[str, object]) -> None:
        """Prepare each dataset of the node, so that loading an input gives the step's argument."""
        from kedro.io import MemoryDataset

        catalog, node, is_further_rank = self._project.catalog, self._node, _is_further_rank()
        _mute_log_files()
        for name in dict.fromkeys([*node.inputs, *node.outputs, *node.confirms]):
            if is_parameter(name):
                catalog._datasets[name] = held = MemoryDataset(copy_mode="deepcopy")
                held._data = inputs[name]
                continue
            entry = self._project.entry(name)
            dataset = self._made(name, entry)
            value = inputs.get(name)
            if name in node.outputs and is_further_rank:  # Only the first saves the node's outputs.
                catalog._datasets[name] = MemoryDataset(copy_mode="assign")
            elif name in node.outputs:
                if entry.versioned and entry.hands_on_its_file and self._project.holds(entry):
                    # It would read all versions to warn of a later one. The driver sees to that.
                    dataset._fetch_latest_load_version = dataset.resolve_save_version
            elif isinstance(value, Data) and entry.path:
                self._place(value, entry, entry.path, dataset)
            elif value is not None and (memory := _memory_of(dataset)):
                _fill(memory, value)
        if not is_further_rank:
            self._project.hook_manager.register(_saving_hooks(self))

    def _made(self, name: str, entry: CatalogEntry) -> Any:
        from kedro.io.core import generate_timestamp

        catalog = self._project.catalog
        if context().attempt > 1:  # The last attempt may have saved under the session's version.
            catalog._save_version = generate_timestamp()
        if config := config_of(catalog, name):
            if name not in catalog._lazy_datasets:
                catalog._add_from_config(name, config)
            lazy = catalog._lazy_datasets[name]
            # Importing the class by name would make its whole module count.
            lazy.config = _typed(lazy.config, entry.classes)
            lazy.save_version = catalog._save_version
        return catalog.get(name, fallback_to_runtime_pattern=True)

    def _place(self, data: Data, entry: CatalogEntry, path: Path, dataset: Any) -> None:
        """Put data where its dataset looks. In the user's own folder it is read where it lies."""
        if entry.versioned:
            # The argument is the version to load, whatever it is called and whatever else is there.
            innermost(dataset)._get_load_path = lambda: PurePosixPath(data._local())
            return
        with recorder:
            # A link may lead from a job's copy back to the user's data.
            is_private = self._project.is_copy and self._project.path in path.resolve().parents
            if path.exists() and not is_private:
                return
        source = data._local()
        with recorder:
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(data, Dir):
                shutil.rmtree(path, ignore_errors=True)
                shutil.copytree(source, path)
            else:
                shutil.copyfile(source, path)
        node = self._node
        written = (self._project.entry(name).path for name in (*node.outputs, *node.confirms))
        if not any(each and each.is_relative_to(path) for each in written):
            recorder.emit(Op.TEMPORARY, str(path))  # The argument stands for it.

    def note_saved(self, name: str, data: object) -> None:
        """Digest data that was saved elsewhere, as Stepwell can't check it there."""
        dataset, entry = self._project.catalog[name], self._project.entry(name)
        if entry.path is None and not _memory_of(dataset):
            try:
                digest = digest_value(data, root=str(self._project.path)).digest
            except UnhashableError:
                digest = os.urandom(32).hex()
            self._saved.setdefault(name, []).append(digest)

    def results(self) -> dict[str, object]:
        return {name: self._result(name) for name in self._node.outputs}

    def _result(self, name: str) -> object:
        dataset, entry = self._project.catalog[name], self._project.entry(name)
        if memory := _memory_of(dataset):
            return _content(memory)
        if entry.path is None or not self._project.holds(entry):
            return self._saved.get(name)
        path = entry.path
        if entry.versioned:
            path = path / dataset.resolve_save_version() / path.name
        with recorder:
            return data_at(path)


def data_at(path: Path) -> Data | None:
    return Dir(path) if path.is_dir() else File(path) if path.is_file() else None


def _typed(config: Any, classes: list[type]) -> dict[str, Any]:
    typed = {**(config if isinstance(config, dict) else {}), "type": classes[0]}
    return typed | ({"dataset": _typed(config["dataset"], classes[1:])} if classes[1:] else {})


def _memory_of(dataset: Any) -> Any:
    """Return the dataset that holds the data between the nodes of one `kedro run`, if any does."""
    if innermost(dataset) is not dataset:
        return dataset._cache
    return dataset if getattr(dataset, "_EPHEMERAL", False) else None


def _fill(memory: Any, value: object) -> None:
    from kedro.io import MemoryDataset

    if isinstance(memory, MemoryDataset):
        memory._data = value
    else:
        memory.save(value)


def _content(memory: Any) -> object:
    from kedro.io import MemoryDataset

    if isinstance(memory, MemoryDataset):
        return memory._data if memory.exists() else None
    return memory.load()


def _saving_hooks(catalog: NodeCatalog) -> object:
    from kedro.framework.hooks import hook_impl

    class SavingHooks:
        """This plugin reports each object that the node saves."""

        @hook_impl  # type: ignore[untyped-decorator]
        def after_dataset_saved(self, dataset_name: str, data: object) -> None:
            catalog.note_saved(dataset_name, data)

    return SavingHooks()


def _mute_log_files() -> None:
    """Hide what log handlers do to their files, since rotating a log shapes no result."""

    def mute(handler: Any) -> None:
        handle = handler.handle

        def muted(record: logging.LogRecord) -> object:
            with recorder:
                return handle(record)

        handler.handle = muted

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    for handler in {each for logger in loggers for each in getattr(logger, "handlers", ())}:
        if isinstance(handler, logging.FileHandler):
            mute(handler)
