"""Pipelines that are written in another tool's format. Packages add them as entry points."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from stepwell.authoring.pipeline import Pipeline
from stepwell.config.settings import Settings, find_root
from stepwell.model.plugins import load_plugin, plugin_names

# Stands before a format's name where a program's entry would have a module's name.
ENTRY_PREFIX = "format:"


class FormatOption(NamedTuple):
    """An option that a format adds to the commands that load a pipeline. It may be repeated."""

    flags: tuple[str, ...]  # the first, without its dashes, is its name
    metavar: str
    help: str
    sets_params: bool = False  # it is `-p` for several parameters, with commas between them

    @property
    def name(self) -> str:
        return self.flags[0].removeprefix("--")


class Format(ABC):
    options: ClassVar[Sequence[FormatOption]] = ()
    # Whether tags also serve other ends than routing, so that the config needn't name them all.
    has_free_tags: ClassVar[bool] = False

    # These are set before `load`.
    given: dict[str, list[str]]  # a resumed run is given what `load` leaves here
    will_run: bool
    is_shipped: bool  # this is a task of an exported pipeline, in a copy of the project

    @abstractmethod
    def claims(self, path: Path) -> bool:
        """Asked about every target that isn't a Python file, so it must import little."""

    def root(self, path: Path) -> Path:
        return find_root(path if path.is_dir() else path.parent)

    def enter(self, path: Path) -> None:  # noqa: B027
        """Make this process able to run the steps. Jobs call it too, and never call `load`."""

    @abstractmethod
    def load(
        self, path: Path, pipeline: str, settings: Settings, params: Mapping[str, str]
    ) -> Pipeline[..., Any]:
        """`pipeline` is what follows the colon, if anything does."""

    def conclude(self, run: Any) -> None:  # noqa: B027
        """Called in the driver with the `sw.Run`, once that has ended."""


def format_named(name: str) -> Format:
    found: Format = load_plugin("formats", name)()
    return found


def format_of(path: Path) -> str | None:
    return next((name for name in plugin_names("formats") if format_named(name).claims(path)), None)
