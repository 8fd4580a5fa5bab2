"""Puts all hooks in place."""

from __future__ import annotations

import sys
from typing import Any

from . import clock, environment, files, modules, processes
from .patches import Patches
from .recorder import recorder

_handlers: files.Handlers = {}
_audited = False


def install() -> Patches:
    """Hook this process, for the observer that `recorder.traced` names."""
    global _audited
    _handlers.clear()
    _handlers.update(files.AUDITS | modules.AUDITS | processes.AUDITS)
    if not recorder.traced:
        _handlers.update(files.UNTRACED_AUDITS | processes.UNTRACED_AUDITS)
    _handlers["exec"] = modules.executing
    if not _audited:  # an audit hook can't be removed
        _audited = True
        sys.addaudithook(_audit)
    patches = Patches()
    for part in (modules, files, environment, clock, processes):
        part.install(patches)
    patches.rebind()
    return patches


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _handlers:
        if event == "exec":  # it also ends a muted stretch
            modules.executing(args[0])
        elif recorder.listening():
            recorder.run(_handlers[event], *args)
