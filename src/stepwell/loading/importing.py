"""Importing a pipeline's file under a given name."""

import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

in_progress = False


def import_file(name: str, path: Path) -> ModuleType:
    global in_progress
    in_progress = True
    try:
        return _import_file(name, path)
    finally:
        in_progress = False


def enter(name: str, path: Path) -> None:
    """Load a program's entry again, in a process that inherited nothing."""
    from stepwell.loading.formats import ENTRY_PREFIX, format_named

    if name.startswith(ENTRY_PREFIX):
        format_named(name.removeprefix(ENTRY_PREFIX)).enter(path)
    else:
        import_file(name, path)


def _import_file(name: str, path: Path) -> ModuleType:
    if "." in name:
        return importlib.import_module(name)
    folders = [str(path.parent)] if path.stem == "__init__" else None
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(
        name, path, loader=loader, submodule_search_locations=folders
    )
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
