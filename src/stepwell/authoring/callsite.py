"""This module finds the user's line, so that a mistake in a pipeline can point at it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from stepwell.model.errors import UsageError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_stated: ContextVar[str] = ContextVar("stepwell_line", default="")


def is_ours(filename: str) -> bool:
    """Tell whether code belongs to Stepwell or is frozen into Python."""
    return filename.startswith((_PACKAGE, "<frozen "))


def call_site() -> str:
    """Return `file:line` of the nearest caller outside Stepwell."""
    if stated := _stated.get():
        return stated
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        is_ours(frame.f_code.co_filename) or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


@contextmanager
def standing_for(where: str) -> Iterator[None]:
    """Attribute what is defined or called meanwhile to a line of a file that isn't Python."""
    token = _stated.set(where)
    try:
        yield
    finally:
        _stated.reset(token)


def mistake(message: str, hint: str = "") -> UsageError:
    """Make an error that points at the user's line."""
    return UsageError(message, hint, call_site())


@contextmanager
def located() -> Iterator[None]:
    """Give the user's line to mistakes that are raised without one."""
    try:
        yield
    except UsageError as error:
        raise UsageError(error.message, error.hint, error.where or call_site()) from None
