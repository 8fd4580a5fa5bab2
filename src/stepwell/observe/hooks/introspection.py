"""Python looking at itself. A warning or a logged traceback quotes source, and that is no read."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .journal import Op
from .patches import Patches
from .recorder import absolute, recorder


def install(patches: Patches) -> None:
    patches.once_imported("linecache", lambda module: _hook_linecache(patches, module))
    patches.once_imported("inspect", lambda module: _hook_inspect(patches, module))
    patches.once_imported("importlib.metadata", lambda module: _hook_metadata(patches, module))


def _hook_linecache(patches: Patches, linecache: ModuleType) -> None:
    getlines = linecache.getlines

    def counted(filename: str, module_globals: Any = None) -> Any:
        if recorder.listening() and recorder.asker(frozenset({"linecache"})):
            recorder.run(_read, filename)
        return getlines(filename, module_globals)

    patches.replace(linecache, "getlines", counted)
    patches.silence(linecache, "updatecache")
    patches.silence(linecache, "checkcache")


def _hook_inspect(patches: Patches, inspect: ModuleType) -> None:
    getsourcelines = inspect.getsourcelines

    def counted(object: Any) -> Any:
        found = getsourcelines(object)
        if recorder.listening() and recorder.asker(frozenset({"inspect"})):
            recorder.run(_read, inspect.getfile(inspect.unwrap(object)))
        return found

    patches.replace(inspect, "getsourcelines", counted)
    patches.silence(inspect, "getsourcefile")
    patches.silence(inspect, "getmodule")


def _read(file: str) -> None:
    with recorder:
        recorder.paths.note(Op.READ, absolute(file))


def _hook_metadata(patches: Patches, metadata: ModuleType) -> None:
    distribution = metadata.distribution

    def counted(distribution_name: str) -> Any:
        if recorder.listening() and recorder.asker(frozenset({"importlib"})):
            recorder.run(_note_modules, metadata, distribution_name)
        return distribution(distribution_name)

    patches.replace(metadata, "distribution", counted)
    patches.silence(getattr(metadata, "FastPath", None), "search")  # it lists all of sys.path


def _note_modules(metadata: ModuleType, name: str) -> None:
    """Asking for a library's version uses that library."""
    with recorder:
        found = next(iter(metadata.distributions(name=name)), None)
        rows = (found and found.read_text("RECORD")) or name.replace("-", "_")
    tops = {row.partition(",")[0].partition("/")[0].removesuffix(".py") for row in rows.split("\n")}
    for top in tops - {"__pycache__"}:
        if top.isidentifier():
            recorder.emit(Op.LIBRARY, top)
