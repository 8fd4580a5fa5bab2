"""Starts the hooks in a Python process that a step started."""

from __future__ import annotations

import os
import sys
import warnings
from importlib.machinery import SourceFileLoader
from typing import Any

from . import appends
from .install import install, install_untraced
from .journal import Journal, Op
from .paths import names_in
from .places import VARIABLE
from .recorder import recorder

_WORKERS = ("from multiprocessing.", "joblib.externals.loky.", "loky.backend.")


def start() -> None:
    observer, tracked, journal, prefix = os.environ[VARIABLE].split("\n")
    is_worker = any(mark in word for word in sys.orig_argv[1:] for mark in _WORKERS)
    recorder.traced = observer == "kernel"
    recorder.code_is_tracked = is_worker and tracked == "tracked"
    if not recorder.code_is_tracked:
        os.environ[VARIABLE] = "\n".join([observer, "untracked", journal, prefix])
    if is_worker and "resource_tracker" in sys.orig_argv[-1]:
        # Ending a pool with its task is no leak: this process is there to clean up after it.
        warnings.filterwarnings("ignore", "resource_tracker: There appear")
    sink = Journal(journal).add
    if recorder.code_is_tracked and "resource_tracker" not in sys.orig_argv[-1]:
        sink(Op.WORKER, "", None)
    if sys.prefix != prefix:
        # Another environment's libraries: their versions are in the names of their folders.
        for entry in sys.path:
            if entry.endswith(("site-packages", "dist-packages")) and (names := names_in(entry)):
                sink(Op.LIST, entry, names)
    _distrust_bytecode()
    patches = install()
    appends.install(patches)
    if not recorder.traced:
        install_untraced(patches)
    recorder.sink = sink


def _distrust_bytecode() -> None:
    """A `.pyc` outlives an edit that keeps the size and the second of its source."""
    usual = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> Any:
        path = self.get_filename(fullname)
        if recorder.is_project(path):
            return self.source_to_code(self.get_data(path), path)
        return usual(self, fullname)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
