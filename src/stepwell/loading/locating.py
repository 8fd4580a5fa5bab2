"""Finding and importing the pipeline that `FILE[:PIPELINE]` names."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from stepwell.authoring.pipeline import Pipeline
from stepwell.authoring.step import Step
from stepwell.config.settings import Settings, find_root
from stepwell.fingerprint.code.sources import pin_sources
from stepwell.fingerprint.project import Project
from stepwell.fingerprint.state import imports
from stepwell.loading.importing import import_file
from stepwell.loading.mistakes import users_mistakes
from stepwell.loading.program import Program
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest
from stepwell.reuse.imports import record_import_reads

if TYPE_CHECKING:
    from stepwell.loading.formats import PipelineFormat


class Target(NamedTuple):
    path: Path
    pipeline: str
    root: Path
    format: str | None = None  # unless it is a Python file


def locate(target: str) -> Target:
    where, name = target, ""
    if not os.path.exists(target) and ":" in target:
        where, _, name = target.rpartition(":")
    path = Path(where)
    if not path.exists():
        path = _module_file(where)
    if path.suffix != ".py":
        from stepwell.loading.formats import format_named, format_of

        real = Path(os.path.realpath(path))
        if kind := format_of(real):
            return Target(real, name, format_named(kind).root(real), kind)
    if path.is_dir() or path.suffix == ".ipynb":
        raise UsageError(
            f"{where} isn't a Python file",
            "Name the file that defines the pipeline. In a notebook, call sw.run(pipeline).",
        )
    path = Path(os.path.realpath(path.absolute().parent), path.name)
    return Target(path, name, find_root(path.parent))


def _module_file(name: str) -> Path:
    """The file of a dotted module name, found without importing its packages."""
    if all(part.isidentifier() for part in name.split(".")) and not name.endswith(".py"):
        root = find_root(Path.cwd())
        for folder in (Path.cwd(), root, root / "src", *map(Path, sys.path)):
            base = folder.joinpath(*name.split("."))
            for candidate in (base.with_suffix(".py"), base / "__init__.py"):
                if candidate.is_file():
                    return candidate
    folder = Path(name).parent
    nearby = sorted(str(path) for path in folder.glob("*.py"))
    raise UsageError(
        f"there is no file {name}",
        suggest(name, nearby, "Python files there") if nearby else "`stepwell init` writes one.",
    )


def _module_name(path: Path, root: Path) -> tuple[str, Path]:
    """The name under which the project would import the file, and the folder that starts from."""
    parts = [] if path.stem == "__init__" else [path.stem]
    folder = path.parent
    while (folder / "__init__.py").exists() and folder.name.isidentifier():
        parts.insert(0, folder.name)
        folder = folder.parent
    source = root / "src"
    if not parts or "." in path.stem or folder == root.parent:
        return path.stem.replace(".", "_"), path.parent
    if source in folder.parents and all(p.isidentifier() for p in folder.relative_to(source).parts):
        return ".".join([*folder.relative_to(source).parts, *parts]), source
    return ".".join(parts), folder


def load(
    target: Target,
    settings: Settings,
    params: Mapping[str, str],
    options: Mapping[str, Sequence[str]] | None = None,
    *,
    will_run: bool = False,
    is_shipped: bool = False,
) -> tuple[Pipeline[..., Any], Program]:
    """Makes this process the project's: its working folder, its import path and its arguments."""
    path, root = target.path, target.root
    imports.log.stop()  # other processes import this file too, so only its body has to be followed
    os.chdir(root)
    sys.argv = [str(path)]
    if target.format:
        from stepwell.loading.formats import format_named

        kind = format_named(target.format)
        kind.given = {name: list(texts) for name, texts in (options or {}).items()}
        kind.will_run, kind.is_shipped = will_run, is_shipped
        return _load_format(target, kind, settings, params)
    _refuse_options(target, options or ())
    name, top = _module_name(path, root)
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"{name}_pipeline"
    folders = [top, root, root / "src"]
    sys.path[:0] = [str(folder) for folder in dict.fromkeys(folders) if folder.is_dir()]
    # A script beside an `__init__.py` may still import its neighbours by their bare names.
    sys.path.append(str(path.parent))
    project = Project(root)
    pin_sources(project)
    with users_mistakes(project, f"importing {path.name}"), record_import_reads(root) as reads:
        module = import_file(name, path)
    return _choose(module, target), Program(root, (name, str(path)), reads)


def _refuse_options(target: Target, names: Iterable[str]) -> None:
    for name in names:
        raise UsageError(
            f"--{name} doesn't apply to {target.path.name}",
            "Leave it out. `stepwell run --help` says which format it is for.",
        )


def _load_format(
    target: Target, kind: "PipelineFormat", settings: Settings, params: Mapping[str, str]
) -> tuple[Pipeline[..., Any], Program]:
    from stepwell.loading.formats import ENTRY_PREFIX

    path, root = target.path, target.root
    _refuse_options(target, sorted(kind.given.keys() - {option.name for option in kind.options}))
    project = Project(root)
    pin_sources(project)
    with users_mistakes(project, f"loading {path.name}"), record_import_reads(root) as reads:
        kind.enter(path)
        pipeline = kind.load(path, target.pipeline, settings, params)
    return pipeline, Program(root, (f"{ENTRY_PREFIX}{target.format}", str(path)), reads, kind)


def _choose(module: ModuleType, target: Target) -> Pipeline[..., Any]:
    found = {name: each for name, each in vars(module).items() if isinstance(each, Pipeline)}
    where = str(target.path)
    if target.pipeline:
        if chosen := found.get(target.pipeline) or next(
            (each for each in found.values() if each.name == target.pipeline), None
        ):
            return chosen
        if isinstance(getattr(module, target.pipeline, None), Step):
            hint = f"To run up to it, add --until {target.pipeline}."
            raise UsageError(f"'{target.pipeline}' is a step, not a pipeline", hint, where)
        hint = suggest(target.pipeline, found, "pipelines")
        raise UsageError(f"there is no pipeline '{target.pipeline}'", hint, where)
    own = {name: each for name, each in found.items() if each.__module__ == module.__name__}
    choices = own or found
    if len(set(choices.values())) == 1:
        return next(iter(choices.values()))
    if "main" in choices:
        return choices["main"]
    if not choices:
        raise UsageError("it defines no pipeline", "Mark a function with @sw.pipeline.", where)
    raise UsageError(
        f"it defines several pipelines: {', '.join(choices)}",
        f"Name one, as in {target.path.name}:{next(iter(choices))}.",
        where,
    )
