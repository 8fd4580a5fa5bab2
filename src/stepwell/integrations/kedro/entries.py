"""What a catalog entry comes to, once factories, globals and hooks have had their say."""

import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from stepwell.authoring.annotations import signature_of
from stepwell.fingerprint.values.plain import plain_json
from stepwell.integrations.kedro.credentials import Lacking, declare_written, may_hold_secret
from stepwell.model.errors import UsageError
from stepwell.model.urls import scheme_of

# These become keyword arguments, so the order of their keys can't matter.
_UNORDERED = ("load_args", "save_args", "fs_args", "dataset", "credentials")
_NO_STATE = ("_init_args", "metadata", "_version_cache", "_partition_cache")


@dataclass
class Entry:
    settings: dict[str, object] = field(default_factory=dict)  # plain, and fit to be stored
    private: dict[str, object] = field(default_factory=dict)  # the rest
    has_secret: bool = False  # among the rest
    classes: list[type] = field(default_factory=list)  # outermost first
    metadata: object = None
    path: Path | None = None  # if its data is on this machine
    versioned: bool = False

    @property
    def in_memory(self) -> bool:
        return _is_a(self.classes[0], "MemoryDataset")

    @property
    def is_folder(self) -> bool:
        return any(map(_is_folder, self.classes))

    @property
    def hands_on_its_file(self) -> bool:
        """A cache gives the nodes that follow the very object that was saved."""
        return not _is_cache(self.classes[0])

    @property
    def libraries(self) -> list[ModuleType]:
        """What its classes import. kedro-datasets itself requires none of those."""
        homes = (sys.modules.get(base.__module__) for each in self.classes for base in each.__mro__)
        members = (
            member
            for home in homes
            if home and home.__name__.startswith("kedro_datasets")
            for member in vars(home).values()
        )
        names = {each.__name__.partition(".")[0] for each in members if type(each) is ModuleType}
        return [sys.modules[name] for name in sorted(names & sys.modules.keys())]

    @property
    def lacking_credentials(self) -> str | None:
        found = self.private.get("credentials")
        return found.name if isinstance(found, Lacking) else None


def is_parameter(name: str) -> bool:
    return name == "parameters" or name.startswith("params:")


def config_of(catalog: Any, name: str) -> dict[str, Any] | None:
    """None if a hook has made the dataset, or has had the chance to alter it."""
    if name in catalog._datasets or not hasattr(catalog, "_lazy_datasets"):
        return None
    lazy = catalog._lazy_datasets.get(name)
    return dict(lazy.config if lazy else catalog.config_resolver.resolve_pattern(name))


def read_entry(catalog: Any, name: str, root: Path) -> Entry:
    """Makes no dataset, since that may start threads or read files."""
    from kedro.io import DatasetError

    config = config_of(catalog, name)
    try:
        entry = _configured(config, root) if config else _made(catalog, name, root)
    except (DatasetError, TypeError) as error:
        raise UsageError(
            f"the catalog entry '{name}' isn't valid: {error}", "Correct it in the catalog."
        ) from None
    if validator := getattr(catalog, "validators", {}).get(name):
        entry.private["validator"] = validator
    if "validator" in entry.private or "validator" in entry.settings:
        entry.private["validates"] = catalog._is_validation_enabled()
    if version := catalog._load_versions.get(name):
        entry.settings["load_version"] = version
    return entry


def _configured(config: dict[str, Any], root: Path) -> Entry:
    entry = Entry(metadata=config.pop("metadata", None))
    level: Any = config
    while level:
        level = level if isinstance(level, dict) else {"type": level}
        kind, arguments = _definition(level)
        if level is config:
            signature_of(kind).bind(**arguments)
        entry.classes.append(kind)
        entry.path = entry.path or _local(level.get("filepath") or level.get("path"), root)
        # The partitions of a folder may be versioned too, but the folder is what counts.
        entry.versioned |= "version" in arguments and not entry.is_folder
        level = level.get("dataset") if _is_folder(kind) or _is_cache(kind) else None
    del config["type"]
    for key, value in _ordered(config, root).items():
        is_public = not may_hold_secret(key, value) and plain_json(value) is not None
        (entry.settings if is_public else entry.private)[key] = value
    declare_written(config)
    entry.has_secret = may_hold_secret("", entry.private)
    return entry


def _definition(config: dict[str, Any]) -> tuple[type, dict[str, Any]]:
    from kedro.io.core import parse_dataset_definition

    kind, arguments = parse_dataset_definition({k: config[k] for k in config if k != "validator"})
    return kind, arguments


def _is_a(kind: type, name: str) -> bool:
    return any(base.__name__ == name for base in kind.__mro__)


def _is_folder(kind: type) -> bool:
    return _is_a(kind, "PartitionedDataset")


def _is_cache(kind: type) -> bool:
    return _is_a(kind, "CachedDataset")


def _ordered(value: Any, root: Path, sort: bool = True) -> Any:
    if type(value) is dict:
        keys = sorted(value, key=str) if sort else value
        return {key: _ordered(value[key], root, key in _UNORDERED) for key in keys}
    if type(value) is list:
        return [_ordered(each, root, False) for each in value]
    return value.removeprefix(f"{root}/") if type(value) is str else value


def _local(where: object, root: Path) -> Path | None:
    if not isinstance(where, str | os.PathLike) or scheme_of(text := str(where)) not in (
        "",
        "file",
    ):
        return None
    return Path(os.path.normpath(root / os.path.expanduser(text.removeprefix("file://"))))


def _made(catalog: Any, name: str, root: Path) -> Entry:
    dataset = catalog.get(name, fallback_to_runtime_pattern=True)
    inner = innermost(dataset)
    partitions = [inner._dataset_type] if _is_folder(type(inner)) else []
    where = getattr(inner, "_filepath", None) or getattr(inner, "_path", None)
    return Entry(
        private={"state": state_of(dataset)},
        has_secret=any(may_hold_secret("", getattr(e, "_init_args", "")) for e in (dataset, inner)),
        classes=list(dict.fromkeys([type(dataset), type(inner), *partitions])),
        metadata=getattr(dataset, "metadata", None),
        path=_local(where, root) if getattr(inner, "_protocol", "file") == "file" else None,
        versioned=bool(getattr(inner, "_version", None)),
    )


def innermost(dataset: Any) -> Any:
    return innermost(dataset._dataset) if _is_cache(type(dataset)) else dataset


def state_of(value: Any) -> object:
    """A copy of the containers, in which datasets are what decides their behaviour."""
    from kedro.io import AbstractDataset, Version

    if isinstance(value, AbstractDataset):
        return type(value), dict(_members(value))
    if isinstance(value, Version):
        return "version", value.load  # the one to save is the session's id
    if type(value) is dict:
        return {key: state_of(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(state_of, value))
    return None if type(value) is object else value


def _members(dataset: Any) -> Iterator[tuple[str, object]]:
    from fsspec import AbstractFileSystem

    members: Mapping[str, Any] = vars(dataset)
    for name, member in sorted(members.items()):
        owner = getattr(member, "__self__", member) if inspect.ismethod(member) else member
        if isinstance(owner, AbstractFileSystem):
            yield name, (type(owner), owner.storage_options)
        elif name not in _NO_STATE and not name.startswith("_cached_"):
            yield name, state_of(member)
