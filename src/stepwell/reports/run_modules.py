"""This module imports the project's modules as a run had them, beside any that are loaded.

They become the submodules of a package of their own. Each gets an `__import__` that leads the
project's names there, so no two runs, and no run and the caller, ever share a module.
"""

import builtins
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stdout
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from stepwell.loading.program import importing
from stepwell.model.records import Provenance, Snapshot
from stepwell.store.snapshots import write_files
from stepwell.store.store import Store


def warn_of_variables(snapshot: Snapshot, module: str) -> None:
    if variables := ", ".join(snapshot.variables.get(module, ())):
        words = f"{module} reads {variables} as it is imported; no run keeps a variable's value"
        warnings.warn(words, stacklevel=1)


def _warn_of_gaps(snapshot: Snapshot) -> None:
    """Name the files that the modules may open, and that the store doesn't have as they were."""
    packages = {os.path.dirname(e) for e in snapshot.used if e.endswith("/__init__.py")}
    gaps = {"has *** for its secrets": snapshot.blanked, "wasn't stored": snapshot.left_out}
    for fault, paths in gaps.items():
        for path in (each for each in paths if not each.endswith(".py")):
            if path in snapshot.used or os.path.dirname(path) in packages:
                warnings.warn(f"{path}, which the run's code may need, {fault}", stacklevel=1)


class RunModules:
    """This is the finder of one snapshot's modules. It stays installed, as they import lazily."""

    def __init__(self, store: Store, provenance: Provenance, snapshot: Snapshot) -> None:
        self._package = f"run_{provenance.snapshot[:12]}"
        self._snapshot = snapshot
        # Other checkouts lie beside the top, so that stands some folders down.
        depth = max((file.path.count("../") for file in snapshot.files), default=0)
        folder, inner = store.scratch / self._package, "_/" * depth
        files = (replace(e, path=os.path.normpath(inner + e.path)) for e in snapshot.files)
        self._top, self._root = folder / inner, folder / inner / provenance.root
        self._root.mkdir(parents=True, exist_ok=True)
        write_files(store, files, folder)
        _warn_of_gaps(snapshot)
        self._names = set(self._top_names())
        self.builtins = vars(builtins) | {"__import__": self._import}
        # A computed import has to find the run's modules too.
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self.module, __getattr__=importlib.__getattribute__
        )
        spec = ModuleSpec(self._package, None, is_package=True)
        spec.submodule_search_locations = [
            os.path.normpath(self._top / each) for each in snapshot.import_path
        ]
        sys.modules[self._package] = module_from_spec(spec)
        sys.meta_path.insert(0, self)

    def has(self, module: str) -> bool:
        return module.partition(".")[0] in self._names

    def module(self, name: str, package: str | None = None) -> ModuleType:
        """Import a module by the name that it had in the run."""
        return importlib.import_module(self._own(name), package and self._own(package))

    def definition(self, module: str, qualname: str) -> Any:
        return reduce(getattr, qualname.split("."), self.module(module))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{self._package}.") else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin, self)
        return spec

    @contextmanager
    def running(self, module: ModuleType) -> Iterator[None]:
        """Let a module's top-level code find the run's files, and not the caller's arguments."""
        name, file = module.__name__.partition(".")[2], str(module.__file__)
        if (path := os.path.relpath(file, self._top)) in self._snapshot.blanked:
            warnings.warn(f"{path} is loaded with *** in place of its secrets", stacklevel=1)
        warn_of_variables(self._snapshot, name)
        usual, search_path, sys.argv = sys.argv, sys.path[:], [file]
        try:
            with chdir(self._root), importing(), redirect_stdout(sys.stderr):
                yield
        finally:
            sys.argv, sys.path[:] = usual, search_path

    def _top_names(self) -> Iterator[str]:
        used = set(self._snapshot.used)
        for entry in self._snapshot.import_path:
            for path in (each.path for each in self._snapshot.files if each.path.endswith(".py")):
                first, *rest = Path(os.path.relpath(f"/{path}", f"/{entry}")).parts
                name = first.removesuffix(".py")
                is_module = rest in ([], ["__init__.py"]) and name not in sys.stdlib_module_names
                if first != ".." and (path in used or is_module):
                    yield name

    def _own(self, name: str) -> str:
        return f"{self._package}.{name}" if self.has(name) else name

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> ModuleType:
        if level or not self.has(name):
            found = __import__(name, globals, locals, fromlist, level)
            return self._importlib if found is importlib else found
        found = __import__(self._own(name), globals, locals, fromlist)
        return found if fromlist else self.module(name.partition(".")[0])


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, modules: RunModules) -> None:
        super().__init__(name, path)
        self._modules = modules

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._modules.builtins
        code = self.source_to_code(Path(self.path).read_bytes(), self.path)
        with self._modules.running(module):
            exec(code, vars(module))
