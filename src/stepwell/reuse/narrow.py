"""A narrow key covers only what a task turned out to use of its code and its configs.

A task's key covers all that it could reach, as that is known before it runs. When an edit has
changed the key, a result under an earlier key still serves if its narrow key is the same.
"""

import sys
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import NamedTuple

from stepwell.authoring.actions import action_of
from stepwell.fingerprint.code.entries import entries_of
from stepwell.fingerprint.values.names import look_up, main_name
from stepwell.libraries import adapter_for
from stepwell.model.values import HELD, LINKED, PATHS, Value
from stepwell.reuse.code import CodeCache, TaskCode
from stepwell.reuse.tasks import Keys, Task, definitions_in, key_of, libraries_in
from stepwell.store.store import Store

_LARGEST_CONFIG = 1 << 18


class Narrowed(NamedTuple):
    """This is a task as it counts once it is known which functions never ran."""

    key: str
    code: TaskCode
    # By argument, this has the digest of each entry that it reads, for those not read whole.
    entries: dict[str, dict[str, str]]


class NarrowKeys:
    """This makes narrow keys, the same way for a result that is stored and for one that is sought.

    Threads may share it.
    """

    def __init__(self, book: CodeCache, keys: Keys, store: Store) -> None:
        self._book, self._keys, self._store = book, keys, store
        self._entries: dict[Hashable, dict[str, str]] = {}

    def of(self, task: Task, idle: Iterable[str]) -> Narrowed | None:
        """Narrow a task that never runs these functions, or return None if all of it counts."""
        call = task.call
        if not action_of(call.function).is_python or task.code.needs_all:
            return None
        entries, given = self.entries(task), task.keyed()
        whole = [value for name, value in given.items() if name not in entries]
        names, libraries = definitions_in(whole), libraries_in(whole)
        code = self._book.narrowed(
            call.function, names, call.node.callee, libraries, frozenset(idle)
        )
        digests = [(n, str(entries.get(n) or self._keys.digest(v))) for n, v in given.items()]
        return (
            None if code.needs_all else Narrowed(key_of(task, code.digest, digests), code, entries)
        )

    def entries(self, task: Task) -> dict[str, dict[str, str]]:
        """Digest the entries that a task reads of the configs that all of a map's items get."""
        found = {}
        for name, value in task.call.fixed.items():
            if (key := (id(task.code), name, value.digest)) not in self._entries:
                self._entries[key] = self._digest_entries(task, name, value)
            if digests := self._entries[key]:
                found[name] = digests
        return found

    def _digest_entries(self, task: Task, name: str, value: Value) -> dict[str, str]:
        function, callee = task.call.function, task.call.node.callee
        if name not in task.keyed() or not _may_be_config(value):
            return {}
        if () in (paths := self._book.entries_read(function, name, callee)):
            return {}
        read = entries_of(self._load(value), paths) or {}
        return {spelled: self._book.digest(name, each, callee) for spelled, each in read.items()}

    def _load(self, value: Value) -> object:
        from stepwell.store.encoding.packer import unpack

        with suppress(Exception):  # The task itself will say what is wrong with it.
            return unpack(value, self._store.objects.local, repr)
        return None


def _may_be_config(value: Value) -> bool:
    """Tell whether a value has entries, and is cheap to load here."""
    if value.text[:1] not in ("", "{") or value.unhashable or value.generators:
        return False
    parts = list(value.walk())
    if any(each.is_data or each.codec in (HELD, LINKED, PATHS) for each in parts):
        return False
    has_configs = (any(e.entries for e in adapter_for(m).classes.values()) for m in value.modules)
    modules = (*value.modules, *(module for module, _ in value.definitions))
    is_loaded = all(each in sys.modules or each == main_name() for each in modules)
    if any(hasattr(look_up(*each), "__setstate__") for each in value.definitions):
        return False  # Its own code would run here, and may load a whole model.
    return all(has_configs) and is_loaded and sum(each.size for each in parts) <= _LARGEST_CONFIG
