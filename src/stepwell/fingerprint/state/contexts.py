"""The plain data in the project's context variables and thread-local objects.

It belongs to one thread, so it is read at the call, and written by the task.
"""

import sys
import threading
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from types import ModuleType
from typing import Any

from stepwell.fingerprint.state.setters import is_plain
from stepwell.fingerprint.state.snapshots import Snapshot


def contexts_in(snapshot: Snapshot) -> dict[str, Any]:
    """Return those that are globals, by each `module:name` that they have."""
    return {
        f"{holder.__name__}:{name}": value
        for holder, content in snapshot.entries()
        if type(holder) is ModuleType and isinstance(content, dict)
        for name, value in content.items()
        if issubclass(type(value), ContextVar | threading.local)
    }


def read_contexts(contexts: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for name, each in contexts.items():
        if isinstance(each, threading.local):
            found[name] = {key: value for key, value in vars(each).items() if is_plain(value)}
        else:
            with suppress(LookupError):  # it has neither a value nor a default
                found |= {name: value} if is_plain(value := each.get()) else {}
    return deepcopy(found)


def write_contexts(values: dict[str, Any]) -> None:
    for name, value in values.items():
        module, _, key = name.partition(":")
        with suppress(KeyError):  # then the step doesn't use it
            each = vars(sys.modules[module])[key]
            if isinstance(each, threading.local):
                for old in [old for old, held in vars(each).items() if is_plain(held)]:
                    del vars(each)[old]
                vars(each).update(value)
            else:
                each.set(value)
