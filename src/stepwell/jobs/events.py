"""This module has moved: use `stepwell.execute.executor`."""

from typing import Any

from msgspec import Struct

from stepwell.execute.executor import Crashed, Notice, Printed, Refused  # moved
from stepwell.execute.executor import DebuggerStarted as Debugging  # moved

__all__ = ["Crashed", "Debugging", "Notice", "Printed", "Refused"]
News = Any


class TasksFiled(Struct):
    submit: Any
    filed: Any
    inherited: bool


class Stopped(Struct):
    task: Any
    remains: Any
