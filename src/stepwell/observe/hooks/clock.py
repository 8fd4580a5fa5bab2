"""These hooks notice the project asking for the date. Timers and libraries' stamps don't count."""

from __future__ import annotations

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .journal import Op
from .patches import Patches
from .recorder import recorder

# These standard modules ask on their caller's behalf.
_RELAYS = frozenset({"email.utils"})
# Each of these means the present, unless it has an argument at this position.
_TIME_ARGUMENT = {"strftime": 1, "localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0}


def install(patches: Patches) -> None:
    for name, position in _TIME_ARGUMENT.items():
        patches.precede(time, name, _unless_given(f"time.{name}", position))

    def patch_datetime(module: ModuleType) -> None:
        _hook_method(patches, module.datetime, "now")
        _hook_method(patches, module.datetime, "utcnow")
        _hook_method(patches, module.date, "today", module.datetime)

    patches.once_imported("datetime", patch_datetime)


def _asked(subject: str) -> None:
    if recorder.asker(_RELAYS, "clock_relays"):
        recorder.emit(Op.UNCHECKABLE, subject, "clock")


def _unless_given(subject: str, position: int) -> Callable[..., None]:
    def before(*args: object) -> None:
        if len(args) <= position or args[position] is None:
            _asked(subject)

    return before


def _hook_method(patches: Patches, owner: type, name: str, *heirs: type) -> None:
    original = vars(owner)[name]
    bound = [(cls, getattr(cls, name)) for cls in (owner, *heirs)]

    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.listening():
            recorder.run(_asked, f"{cls.__name__}.{name}")
        return original.__get__(None, cls)(*args, **kwargs)

    method.__name__ = name
    method.__qualname__ = f"{owner.__name__}.{name}"
    patches.replace(owner, name, classmethod(method))
    for cls, before in bound:
        patches.swap(before, getattr(cls, name))
