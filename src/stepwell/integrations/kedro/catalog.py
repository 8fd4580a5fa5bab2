"""This module reads a Kedro catalog: its entries, their saved versions and their credentials."""

import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path
from types import ModuleType
from typing import Any

from stepwell.authoring.signatures import signature_of
from stepwell.fingerprint.values.plain import plain_json
from stepwell.model.errors import UsageError
from stepwell.model.secrecy import declare_secrets
from stepwell.model.urls import is_url, scheme_of, without_credentials

# These become keyword arguments, so the order of their keys can't matter.
_UNORDERED = ("load_args", "save_args", "fs_args", "dataset", "credentials")
_NO_STATE = ("_init_args", "metadata", "_version_cache", "_partition_cache")

CREDENTIALS_VARIABLE = "STEPWELL_KEDRO_CREDENTIALS"

_CREDENTIAL_FILES = ("**/credentials*",)
_SECRET_KEY = re.compile(
    r"(?i)credential|secret|token|passw|auth(?!or$)|cookie|connection_?string|headers$"
    r"|(api|access|account|private)[-_]?key|^(key|con|pwd|dsn)$"
)
# These say where and as whom, and their values are often ordinary words.
_PUBLIC_KEY = re.compile(
    r"(?i)(user|host|region|account|profile|database|db|schema|warehouse|role|project|bucket)"
    r"(_?name|_id)?|port|driver|dialect|protocol|location|authenticator"
    r"|.*(type|mode|style|version|method)"
)


@dataclass
class CatalogEntry:
    """An entry says what a dataset comes to, once factories, globals and hooks are applied.

    Its values count in the key of each node that loads or saves the dataset.
    """

    settings: dict[str, object] = field(default_factory=dict)  # These are plain, and may be stored.
    private: dict[str, object] = field(default_factory=dict)  # These count only by a digest.
    has_secret: bool = False  # One of the private values may be a secret.
    classes: list[type] = field(default_factory=list)  # The outermost comes first.
    metadata: object = None
    path: Path | None = None  # It is set if the data is on this machine.
    versioned: bool = False

    @property
    def in_memory(self) -> bool:
        return _is_a(self.classes[0], "MemoryDataset")

    @property
    def is_folder(self) -> bool:
        return any(map(_is_folder, self.classes))

    @property
    def hands_on_its_file(self) -> bool:
        """Tell whether later nodes load the file. A cache gives them the saved object instead."""
        return not _is_cache(self.classes[0])

    @property
    def libraries(self) -> list[ModuleType]:
        """List the libraries that its classes import, as kedro-datasets requires none."""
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
        return found.name if isinstance(found, MissingCredentials) else None


def is_parameter(name: str) -> bool:
    return name == "parameters" or name.startswith("params:")


def config_of(catalog: Any, name: str) -> dict[str, Any] | None:
    """Return a dataset's config, or None if a hook has made it or could have altered it."""
    if name in catalog._datasets or not hasattr(catalog, "_lazy_datasets"):
        return None
    lazy = catalog._lazy_datasets.get(name)
    return dict(lazy.config if lazy else catalog.config_resolver.resolve_pattern(name))


def read_entry(catalog: Any, name: str, root: Path) -> CatalogEntry:
    """Read an entry without making its dataset, since that may start threads or read files."""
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


def _configured(config: dict[str, Any], root: Path) -> CatalogEntry:
    from kedro.io.core import parse_dataset_definition

    entry = CatalogEntry(metadata=config.pop("metadata", None))
    level: Any = config
    while level:
        level = level if isinstance(level, dict) else {"type": level}
        kind, arguments = parse_dataset_definition({k: level[k] for k in level if k != "validator"})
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
    text = str(where)
    if not isinstance(where, str | os.PathLike) or scheme_of(text) not in ("", "file"):
        return None
    return Path(os.path.normpath(root / os.path.expanduser(text.removeprefix("file://"))))


def _made(catalog: Any, name: str, root: Path) -> CatalogEntry:
    """Read the entry of a dataset that exists already, from the object's own state."""
    dataset = catalog.get(name, fallback_to_runtime_pattern=True)
    inner = innermost(dataset)
    partitions = [inner._dataset_type] if _is_folder(type(inner)) else []
    where = getattr(inner, "_filepath", None) or getattr(inner, "_path", None)
    return CatalogEntry(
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
    """Copy a value's containers, and put in each dataset's place what decides its behaviour."""
    from kedro.io import AbstractDataset, Version

    if isinstance(value, AbstractDataset):
        return type(value), dict(_members(value))
    if isinstance(value, Version):
        return "version", value.load  # The version to save is the session's id.
    if type(value) is dict:
        return {key: state_of(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(state_of, value))
    return None if type(value) is object else value


def _members(dataset: Any) -> Iterator[tuple[str, object]]:
    from fsspec import AbstractFileSystem

    for name, member in sorted(vars(dataset).items()):
        owner = getattr(member, "__self__", member) if inspect.ismethod(member) else member
        if isinstance(owner, AbstractFileSystem):
            yield name, (type(owner), owner.storage_options)
        elif name not in _NO_STATE and not name.startswith("_cached_"):
            yield name, state_of(member)


def saved_versions(path: Path) -> list[Path]:
    """List the versions of a versioned dataset, with the latest last."""
    return sorted(path.glob(f"*/{escape(path.name)}"))


def declare_credentials(credentials: object) -> None:
    """Have these secrets blanked in what is stored, and refused in what goes to a job."""
    declare_secrets(_secrets_in(credentials))


def declare_written(config: Mapping[Any, object]) -> None:
    """Declare the credentials that a catalog entry spells out."""
    for key, value in config.items():
        if key == "credentials" or (isinstance(value, str) and _is_secret_text(key, value)):
            declare_credentials(value)
        elif isinstance(value, Mapping):
            declare_written(value)


def _is_secret_text(key: object, text: str) -> bool:
    return key != "key" and may_hold_secret(key, text)  # Alone, `key` often names a table.


def _secrets_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            if not (isinstance(member, str) and _PUBLIC_KEY.fullmatch(str(key))):
                yield from _secrets_in(member)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _secrets_in(member)
    elif isinstance(value, str) and not (is_url(value) and without_credentials(value) == value):
        yield value
        yield from re.findall(r"(?i)(?:://[^/:@]*:|\b(?:password|pwd|accountkey)=)([^@;&]+)", value)


def declare_credential_files(conf_folders: list[Path], loader: Any) -> None:
    """Declare the credential files of every environment, whether or not git ignores them."""
    patterns = {*_CREDENTIAL_FILES, *getattr(loader, "config_patterns", {}).get("credentials", ())}
    folders = [each for conf in conf_folders if conf.is_dir() for each in (conf, *conf.glob("*/"))]
    found = (path for folder in folders for each in patterns for path in folder.glob(each))
    archives = (conf for conf in conf_folders if conf.is_file())
    declare_secrets(paths=(str(path) for path in (*found, *archives) if path.suffix != ".py"))


def may_hold_secret(key: object, value: object) -> bool:
    """Tell whether a part of a catalog entry may have credentials written out in it."""
    if value is not None and _SECRET_KEY.search(str(key)):
        return True
    if isinstance(value, Mapping):
        return any(may_hold_secret(*each) for each in value.items())
    if isinstance(value, list | tuple):
        return any(may_hold_secret("", each) for each in value)
    return isinstance(value, str) and without_credentials(value) != value


class JobCredentials(dict[str, Any]):
    """A job gets no credential files, so it has these from its variable instead.

    A name that it lacks is empty, since its node may well not need it.
    """

    def __init__(self, found: Mapping[str, Any]) -> None:
        super().__init__({**found, **_from_variable()})

    def __missing__(self, name: str) -> "MissingCredentials":
        return MissingCredentials(name)

    def __bool__(self) -> bool:
        return True  # Kedro would replace an empty one.


class MissingCredentials(dict[str, Any]):
    """These empty credentials remember their name, so that a failed node can name them."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name


def _from_variable() -> Mapping[str, Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        found = YAML(typ="safe").load(os.environ.get(CREDENTIALS_VARIABLE) or "{}")
    except YAMLError:
        found = None  # The parser's message would quote the text.
    if not isinstance(found, dict):
        raise UsageError(
            f"{CREDENTIALS_VARIABLE} isn't a YAML mapping", "Give it a credentials file's text."
        )
    return found
