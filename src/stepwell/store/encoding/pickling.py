"""Pickling: by name whatever has one, and by value what hasn't."""

import copyreg
import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from types import FunctionType
from typing import Any, BinaryIO

import cloudpickle

from stepwell.fingerprint.values.buffers import view_groups
from stepwell.fingerprint.values.digest import digest_value
from stepwell.fingerprint.values.names import global_generator, is_importable
from stepwell.fingerprint.values.opaque import nature
from stepwell.model.errors import StepwellError, UnhashableError
from stepwell.store.encoding.summaries import describe
from stepwell.store.encoding.unpickling import (
    PROTOCOL,
    preamble,
    restore_array,
    restore_view,
    same_object,
    stored_elsewhere,
)

_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())
_HINT = (
    "Return data instead: a list for a generator, sw.File(path) for a file, or the settings "
    "from which the next step can open its own connection."
)


def dump(
    value: object,
    sink: BinaryIO,
    external: Callable[[object], int | None],
    arrays: Sequence[object] = (),
) -> None:
    """Those of the value's `arrays` that are views of the same memory come back as such."""
    sink.write(preamble())
    try:
        Pickler(sink, external, arrays).dump(value)
    except (StepwellError, OSError, MemoryError):
        raise
    except Exception as error:  # any class's own code may run here
        raise _refusal(value, error.__cause__ or error, external) from error


def _refusal(
    value: object, error: BaseException, external: Callable[[object], int | None]
) -> StepwellError:
    opening = f"This {describe(value)} can't be stored"
    if isinstance(error, RecursionError):
        return StepwellError(
            f"{opening}: it is nested too deeply.", "Flatten it, as a list of nodes for example."
        )
    try:  # the digest stumbles over the same things, and knows where they are
        digest_value(
            value,
            root="",
            stored=True,
            substitute=lambda part: None if external(part) is None else "",
        )
    except UnhashableError as located:
        error = Exception(located.message.replace(" can't be hashed", ""))
    return StepwellError(f"{opening}: {error}", _HINT)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        sink: BinaryIO,
        external: Callable[[object], int | None],
        arrays: Sequence[object] = (),
    ) -> None:
        super().__init__(sink, protocol=PROTOCOL)
        self._external = external
        self._views = _reduce_views(arrays)
        self._storages: dict[object, object] = {}

    def reducer_override(self, value: Any) -> Any:
        """Unlike `persistent_id`, this isn't called for each number and string."""
        if (index := self._external(value)) is not None:
            return stored_elsewhere, (index,)
        kind = type(value)
        if kind is FunctionType or issubclass(kind, type):
            # cloudpickle would copy a script's classes, and a later run would get old code.
            return NotImplemented if is_importable(value) else super().reducer_override(value)
        if kind is _LOCK or kind is _RLOCK:  # nobody holds it in the process that loads it
            return threading.Lock if kind is _LOCK else threading.RLock, ()
        if (what := nature(kind)) not in (None, "logger"):
            raise TypeError(f"this {what} ({kind.__name__}) wouldn't mean the same later")
        if name := global_generator(value):
            return resolve_name, (name,)
        if issubclass(kind, BaseException):
            return _reduce_exception(value)
        if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.ndarray):
            return self._views.get(id(value)) or _reduce_array(value, numpy)
        if kind.__name__ == "TypedStorage" and kind.__module__ == "torch.storage":
            # Each tensor wraps its memory anew, so pickle would give tied weights a copy each.
            first = self._storages.setdefault((value._cdata, value.dtype), value)
            return NotImplemented if first is value else (same_object, (first,))
        return NotImplemented


def _reduce_views(arrays: Sequence[object]) -> dict[int, Any]:
    """By id, how to make each of the NumPy arrays that overlap from one piece of memory."""
    recipes, numpy = {}, sys.modules.get("numpy")
    for group in view_groups(arrays):
        if numpy and type(group[0].value) is numpy.ndarray:
            start = min(view.start for view in group)
            size = max(view.end for view in group) - start
            memory = numpy.frombuffer((ctypes.c_ubyte * size).from_address(start), numpy.uint8)
            for array in (view.value for view in group):
                offset = array.__array_interface__["data"][0] - start
                arguments = memory, array.shape, array.dtype, offset, array.strides
                recipes[id(array)] = restore_view, arguments
    return recipes


def _reduce_exception(error: BaseException) -> Any:
    """Pickle would call `__init__` with `args`, which a class with its own seldom accepts."""
    kind = type(error)
    if _pickles_like(kind, BaseException) and isinstance(kind.__init__, FunctionType):
        return copyreg.__newobj__, (kind, *error.args), vars(error)  # type: ignore[attr-defined]
    return NotImplemented


def _pickles_like(kind: type, base: type) -> bool:
    methods = ("__reduce__", "__reduce_ex__")
    return all(getattr(kind, method) is getattr(base, method) for method in methods)


def _reduce_array(array: Any, numpy: Any) -> Any:
    """NumPy would bring a read-only array back read-only, and drop a subclass's attributes."""
    kind = type(array)
    if kind is numpy.ndarray:
        if array.flags.writeable and array.flags.forc:
            return NotImplemented
        return array.copy("A").__reduce_ex__(PROTOCOL)
    inherited = _pickles_like(kind, numpy.ndarray)
    if inherited and kind is not numpy.memmap and getattr(array, "__dict__", None):
        return restore_array, (numpy.asarray(array), kind, vars(array))
    return NotImplemented
