"""This module keeps the latest version of a dataset as `kedro run` would have left it."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from stepwell.authoring.data import Data, Dir
from stepwell.fingerprint.files import digest_file
from stepwell.integrations.kedro.catalog import saved_versions

if TYPE_CHECKING:
    from stepwell.integrations.kedro.project import KedroProject
    from stepwell.reports.runs import Run


class VersionedOutput(Struct):
    """A node saves this versioned dataset in the project."""

    node: str
    dataset: str
    path: str


def versioned_outputs(project: "KedroProject") -> list[VersionedOutput]:
    return [
        VersionedOutput(node.name, name, str(entry.path))
        for node in project.pipeline.nodes
        for name in node.outputs
        if (entry := project.entry(name)).versioned
        and entry.hands_on_its_file
        and project.holds(entry)
    ]


def bring_forward(outputs: Iterable[VersionedOutput], run: "Run") -> None:
    """Save each reused result again if another version has been saved since."""
    reused = {step.name: step for step in run.steps if step.status == "reused"}
    for output in (each for each in outputs if each.node in reused):
        has_others = len(saved_versions(path := Path(output.path))) > 1
        if has_others and (saved := reused[output.node].result[output.dataset]):
            _make_latest(saved, path)


def _make_latest(data: Data, path: Path) -> None:
    """A version is known by its content, and not by its time."""
    if _content(saved_versions(path)[-1]) != _content(data.path):
        from kedro.io.core import generate_timestamp

        target = path / generate_timestamp() / path.name
        target.parent.mkdir()
        partial = target.with_name(f".{path.name}.partial")
        (shutil.copytree if isinstance(data, Dir) else shutil.copyfile)(data.path, partial)
        partial.rename(target)


def _content(path: Path) -> dict[Path, str]:
    files = (each for each in (path, *path.rglob("*")) if each.is_file())
    return {each.relative_to(path): digest_file(each) for each in files}
