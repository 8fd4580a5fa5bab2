"""An export as it is for any platform: its parameters, and a stage for each part of the graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from stepwell.config.targets import Target
from stepwell.integrations.exports.parameters import Parameter
from stepwell.integrations.exports.places import Place
from stepwell.integrations.exports.runtime.order import ExportedTaskSpec
from stepwell.integrations.exports.runtime.parts import ExportedNode
from stepwell.model.version import __version__


class Stage(NamedTuple):
    part: ExportedNode
    place: Place
    order: ExportedTaskSpec
    env: dict[str, str]  # for the platform to set

    @property
    def id(self) -> str:
        return self.part.node.id


@dataclass
class Plan:
    name: str
    experiment: str
    root: Path
    parameters: Sequence[Parameter]
    stages: Sequence[Stage]
    default: Target


def task_command(place: Place) -> list[str]:
    return [place.python, "-P", "-m", "stepwell.task", __version__]


class Submitted(NamedTuple):
    run_id: str
    url: str


class Platform(ABC):
    title: ClassVar[str]
    extra: ClassVar[str]
    modules: ClassVar[Sequence[str]]
    has_environments: ClassVar[bool] = False

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn

    @abstractmethod
    def pin(self, image: str) -> str | None:
        """The image with the digest that its registry tells, if it does."""

    @abstractmethod
    def documents(self, plan: Plan) -> list[object]: ...

    @abstractmethod
    def validate(self, file: Path) -> None:
        """With the vendor's SDK, and no network."""

    @abstractmethod
    def submit(self, file: Path, plan: Plan, host: str | None) -> Submitted: ...
