"""The settings of a project, with the active profile applied."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from stepwell.config.layout import DEFAULT_LAYOUT, check_layout
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest
from stepwell.model.urls import is_url

CONFIG_FILE = "stepwell.yaml"
DEFAULT_STORE = ".stepwell"
DEFAULT_TARGET = "__default__"

_MARKERS = ([CONFIG_FILE], ["pyproject.toml", ".git"])
_Text = Annotated[str, Meta(min_length=1)]


class Target(Struct, forbid_unknown_fields=True):
    backend: Literal["local"] = "local"
    max_parallel: Annotated[int, Meta(ge=1)] | None = None


class Profile(Struct, forbid_unknown_fields=True):
    store: _Text | None = None
    layout: _Text | None = None
    observe: Literal["auto", "python"] | None = None
    compute: dict[str, Target] | None = None


class ConfigFile(Profile, forbid_unknown_fields=True):
    plain_tags: list[str] = []
    profiles: dict[str, Profile] = {}


class Settings(NamedTuple):
    root: Path
    store: str
    layout: str
    observe: str
    compute: Mapping[str, Target]
    known_tags: frozenset[str]  # of every profile


def find_root(start: Path) -> Path:
    """The folder of stepwell.yaml, else of pyproject.toml or .git, else the one to start from."""
    folders = [start, *start.parents]
    for markers in _MARKERS:
        for folder in folders:
            if any((folder / marker).exists() for marker in markers):
                return folder
    return start


def find_runs_root(start: Path) -> Path:
    """The root for commands that name no pipeline file, which a store may be the only sign of."""
    root = find_root(start)
    marked = (folder for folder in [start, *start.parents] if (folder / DEFAULT_STORE).is_dir())
    nearest = next(marked, root)
    is_marked = any((root / marker).exists() for markers in _MARKERS for marker in markers)
    return root if is_marked else nearest


def load_settings(
    root: Path, profile: str | None = None, store: "str | os.PathLike[str] | None" = None
) -> Settings:
    """A relative `store` starts at the caller's folder, and the config's at the root."""
    named = os.fspath(store or "")
    if named and not is_url(named):
        named = os.path.abspath(os.path.expanduser(named))
    path = root / CONFIG_FILE
    config = ConfigFile()
    if path.exists():
        from stepwell.config.document import read_document

        config = read_document(path, ConfigFile)
    if profile is not None and profile not in config.profiles:
        raise UsageError(
            f"there is no profile '{profile}'",
            suggest(profile, config.profiles, "profiles"),
            str(path),
        )
    active = config.profiles[profile] if profile else Profile()
    layout = active.layout or config.layout or DEFAULT_LAYOUT
    check_layout(layout, str(path))
    compute = config.compute if active.compute is None else active.compute
    tags = {tag for each in (config, *config.profiles.values()) for tag in each.compute or ()}
    stores = named, os.environ.get("STEPWELL_STORE"), active.store, config.store, DEFAULT_STORE
    return Settings(
        root=root,
        store=next(filter(None, stores)),
        layout=layout,
        observe=active.observe or config.observe or "auto",
        compute={DEFAULT_TARGET: Target(), **(compute or {})},
        known_tags=frozenset({*tags, *config.plain_tags} - {DEFAULT_TARGET}),
    )
