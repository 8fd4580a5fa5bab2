"""Between a step's arguments and result, and the catalog that its node loads from and saves to."""

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from stepwell.authoring.context import context
from stepwell.authoring.data import Data, Dir, File
from stepwell.fingerprint.values.digest import digest_value
from stepwell.integrations.kedro.entries import Entry, config_of, innermost, is_parameter
from stepwell.integrations.kedro.project import KedroProject
from stepwell.model.errors import UnhashableError
from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.recorder import recorder


class Handover:
    """Lives in the task's process, and so may change the catalog at will."""

    def __init__(self, project: KedroProject, node: Any) -> None:
        self._project = project
        self._node = node
        self._saved: dict[str, list[str]] = {}

    def receive(self, inputs: Mapping[str, object]) -> None:
        from kedro.io import MemoryDataset

        catalog, node = self._project.catalog, self._node
        _mute_log_files()
        for name in dict.fromkeys([*node.inputs, *node.outputs, *node.confirms]):
            if is_parameter(name):
                catalog._datasets[name] = held = MemoryDataset(copy_mode="deepcopy")
                held._data = inputs[name]
                continue
            entry = self._project.entry(name)
            dataset = self._made(name, entry)
            value = inputs.get(name)
            if name in node.outputs:
                if entry.versioned and entry.hands_on_its_file and self._project.holds(entry):
                    # It would read all versions to warn of a later one. The driver sees to that.
                    dataset._fetch_latest_load_version = dataset.resolve_save_version
            elif isinstance(value, Data) and entry.path:
                self._place(value, entry, entry.path, dataset)
            elif value is not None and (memory := _memory_of(dataset)):
                _fill(memory, value)
        self._project.hook_manager.register(_saving_hooks(self))

    def _made(self, name: str, entry: Entry) -> Any:
        from kedro.io.core import generate_timestamp

        catalog = self._project.catalog
        if context().attempt > 1:  # the last one may have saved under the session's version
            catalog._save_version = generate_timestamp()
        if config := config_of(catalog, name):
            if name not in catalog._lazy_datasets:
                catalog._add_from_config(name, config)
            lazy = catalog._lazy_datasets[name]
            # Importing the class by name would make its whole module count.
            lazy.config = _typed(lazy.config, entry.classes)
            lazy.save_version = catalog._save_version
        return catalog.get(name, fallback_to_runtime_pattern=True)

    def _place(self, data: Data, entry: Entry, path: Path, dataset: Any) -> None:
        """In the user's own folder, data is read where it lies, under watch."""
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
            recorder.emit(Op.TEMPORARY, str(path))  # the argument stands for it

    def note_saved(self, name: str, data: object) -> None:
        """Data elsewhere can't be looked at, so the nodes that take it get a digest of it."""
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
    """What holds the data between the nodes of one `kedro run`, if anything does."""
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


def _saving_hooks(handover: Handover) -> object:
    from kedro.framework.hooks import hook_impl

    class SavingHooks:
        @hook_impl  # type: ignore[untyped-decorator]
        def after_dataset_saved(self, dataset_name: str, data: object) -> None:
            handover.note_saved(dataset_name, data)

    return SavingHooks()


def _mute_log_files() -> None:
    """A rotating handler looks at its file and renames it, and neither shapes a result."""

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
