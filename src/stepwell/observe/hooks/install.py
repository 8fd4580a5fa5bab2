"""Puts all hooks in place."""

from __future__ import annotations

import sys
from typing import Any

from . import (
    clock,
    environment,
    files,
    introspection,
    listings,
    modules,
    processes,
    settings,
    stats,
)
from .patches import Patches
from .recorder import Handlers, recorder

_handlers: Handlers = {}
_audited = False


def install() -> Patches:
    """Put in the hooks that both observers need."""
    global _audited
    _handlers.clear()
    _handlers.update(files.AUDITS | listings.AUDITS | modules.AUDITS | processes.AUDITS)
    _handlers["exec"] = modules.executing
    if not _audited:  # an audit hook can't be removed
        _audited = True
        sys.addaudithook(_audit)
    patches = Patches()
    for part in (modules, stats, introspection, environment, settings, clock, processes):
        part.install(patches)
    return patches


def install_untraced(patches: Patches) -> None:
    """Add those that stand in for the kernel."""
    _handlers.update(files.UNTRACED_AUDITS | processes.UNTRACED_AUDITS)
    files.install_untraced(patches)
    processes.install_untraced(patches)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _handlers:
        if event == "exec":  # it also ends a muted stretch
            modules.executing(args[0])
        elif recorder.listening():
            recorder.run(_handlers[event], *args)
