"""The plain data in the project's context variables and thread-local objects.

It belongs to one thread, so it is read at the call, and written by the task.
"""

import sys
import threading
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

from stepwell.fingerprint.state.setters import is_plain
from stepwell.fingerprint.state.snapshots import Snapshot


def contexts_in(snapshot: Snapshot) -> dict[str, Any]:
    """Return those that are globals, by `module:name`."""
    found = {}
    for place in snapshot.places.values():
        is_context = issubclass(type(place.value), ContextVar | threading.local)
        if is_context and (path := snapshot.path_of(place.value)) and len(path) == 2:
            found[f"{path[0]}:{path[1][1]}"] = place.value
    return found


def read_contexts(contexts: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for name, each in contexts.items():
        if isinstance(each, threading.local):
            found[name] = {key: value for key, value in vars(each).items() if is_plain(value)}
        elif is_plain(value := each.get(each)):
            found[name] = value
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
