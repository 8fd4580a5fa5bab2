"""These hooks notice a step asking for the date, and for the time zone.

A timer and a log line's stamp don't count, and nor do the libraries that are known only to stamp.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FrameType, ModuleType
from typing import Any

from .journal import Op
from .patches import Hooked, Patches
from .recorder import caller, has_flag, is_listed_as, module_of, recorder

# Each of these means the present, unless it has an argument at this position.
_TIME_ARGUMENT = {"strftime": 1, "localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0}
_TIMERS = ("time", "time_ns")
ZONE = "TZ"

_noted: set[str] = set()  # The task has been reported for these, so asking again costs little.
# By their code and position, these calls are harmless whoever leads to them.
_timers: dict[tuple[int, int], CodeType] = {}


class _Timer(Hooked):
    """This stands in for `time.time`, and is quick in a loop whose readings are harmless."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe().f_back
        if frame and (id(frame.f_code), frame.f_lasti) not in _timers and recorder.listening():
            recorder.run(self._before)
        return self.__wrapped__(*args, **kwargs)


def start_afresh() -> None:
    _noted.clear()


def install(patches: Patches) -> None:
    for name, position in _TIME_ARGUMENT.items():
        patches.precede(time, name, _unless_given(name, position))
    for name in _TIMERS:
        patches.precede(time, name, partial(_asked, f"time.{name}"), _Timer)
    patches.precede(time, "clock_gettime", _by_number)

    def patch_datetime(module: ModuleType) -> None:
        _hook_class_method(patches, module.datetime, "now", _asks)
        _hook_class_method(patches, module.datetime, "utcnow", _asks)
        _hook_class_method(patches, module.date, "today", _asks, module.datetime)

    patches.once_imported("datetime", patch_datetime)


def install_zone(patches: Patches) -> None:
    """Hook the conversions to and from local time. What an import converts counts by its value."""
    patches.precede(time, "mktime", lambda _: _used_zone())

    def patch_datetime(module: ModuleType) -> None:
        for owner in (module.datetime, module.date):
            _hook_class_method(patches, owner, "fromtimestamp", _from_timestamp)
        patches.before(module.datetime, "timestamp", _to_timestamp)
        patches.before(module.datetime, "astimezone", _to_zone)

    patches.once_imported("datetime", patch_datetime)


def _from_timestamp(_subject: str, _seconds: object = None, tz: object = None, **_: object) -> None:
    if tz is None:
        _used_zone()


def _to_timestamp(moment: Any) -> None:
    if moment.tzinfo is None:
        _used_zone()


def _to_zone(moment: Any, tz: object = None) -> None:
    if tz is None or moment.tzinfo is None:
        _used_zone()


def _asks(subject: str, *_: object, **__: object) -> None:
    _asked(subject)


def _by_number(clock: int) -> None:
    if clock == time.CLOCK_REALTIME:
        _asked("time.clock_gettime")


def _asked(subject: str) -> None:
    if subject not in _noted and (frame := _user()):
        if not recorder.runs_project(frame):
            subject += f" in {module_of(frame).partition('.')[0]}"
        # The statements of an import each need their own report.
        _noted.update(() if recorder.libraries_count else [subject])
        recorder.emit(Op.UNCHECKABLE, subject, "clock")


def _used_zone() -> None:
    if ZONE not in _noted and _user():
        _noted.add(ZONE)
        recorder.emit(Op.LIBRARY_ENV, ZONE)


def _user() -> FrameType | None:
    """Return the frame that takes this reading, unless it is harmless."""
    frame, first = recorder.user("clock_relays"), caller()
    if frame is not None and not ((timers := load_timers()) and timers.is_timer_or_stamp(frame)):
        return frame
    module = module_of(first)
    stamps = has_flag(module.partition(".")[0], "only_stamps")
    is_vouched = stamps and not any(is_listed_as(module, e) for e in ("relays", "clock_relays"))
    if first and (load_timers().is_always_timer(first) if frame else is_vouched):
        _timers[id(first.f_code), first.f_lasti] = first.f_code
    return None


@cache
def load_timers() -> Any:
    """Return the module that tells timers from dates, which few children need."""
    with recorder, suppress(ImportError):  # The interpreter may be shutting down.
        from . import timers

        return timers
    return None


def _unless_given(name: str, position: int) -> Callable[..., None]:
    def before(*args: object) -> None:
        if len(args) <= position or args[position] is None:
            _asked(f"time.{name}")
        elif name in ("localtime", "ctime"):
            _used_zone()

    return before


def _hook_class_method(
    patches: Patches, owner: type, name: str, hook: Callable[..., None], *heirs: type
) -> None:
    original = vars(owner)[name]
    bound = [(cls, getattr(cls, name)) for cls in (owner, *heirs)]

    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.listening():
            recorder.run(hook, f"{cls.__name__}.{name}", *args, **kwargs)
        if name != "today":
            return original.__get__(None, cls)(*args, **kwargs)
        # It calls `time.time` and `fromtimestamp`, whose hooks have nothing to add.
        was_inside, recorder.thread.inside = recorder.thread.inside, True
        try:
            return original.__get__(None, cls)(*args, **kwargs)
        finally:
            recorder.thread.inside = was_inside

    method.__name__ = name
    method.__qualname__ = f"{owner.__name__}.{name}"
    patches.replace(owner, name, classmethod(method))
    for cls, before in bound:
        patches.swap(before, getattr(cls, name))
