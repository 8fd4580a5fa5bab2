"""Starting a project."""

import shlex
from pathlib import Path

import click

from stepwell.cli.options import json_option
from stepwell.cli.output import say, say_json
from stepwell.config.settings import CONFIG_FILE
from stepwell.model.errors import StorageError

_FILES = {
    CONFIG_FILE: """\
# This file's folder is the project root. Every key is optional.
store: .stepwell  # or s3://..., az://..., gs://...
layout: "runs/{experiment}/{run_id}/{step_id}"
""",
    "pipeline.py": '''\
import stepwell as sw


@sw.step
def numbers(count: int) -> list[int]:
    return list(range(1, count + 1))


@sw.step
def square(number: int) -> int:
    return number * number


@sw.step
def total(squares: list[int]) -> int:
    sw.log_metric("count", len(squares))
    return sum(squares)


@sw.pipeline
def main(count: int = 5) -> int:
    """Run it twice, then with `-p count=6`, and ask `stepwell why`."""
    return total(square.map(numbers(count)))
''',
}


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@json_option
def init(folder: Path, as_json: bool) -> None:
    """Write a stepwell.yaml and a first pipeline. Files that exist are kept.

    \b
    Example:
      stepwell init my-project
    """
    created, kept = [], []
    for name, content in _FILES.items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "x", encoding="utf-8") as file:
                file.write(content)
            created.append(str(folder / name))
        except FileExistsError:
            kept.append(str(folder / name))
        except OSError as error:
            message = f"can't write {folder / name}: {error.strerror}"
            raise StorageError(message, "Name a folder that you can write to.") from error
    if as_json:
        say_json({"created": created, "kept": kept})
        return
    say(*(f"Wrote {path}" for path in created), *(f"Kept {path}, which exists" for path in kept))
    say(f"Next: stepwell run {shlex.quote(str(folder / 'pipeline.py'))}")
