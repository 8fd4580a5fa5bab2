"""Questions about live objects that don't run any of the objects' own code."""

import gc
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from stepwell.fingerprint.values.names import module_of
from stepwell.fingerprint.values.opaque import nature

MISSING: Any = object()
_CODE = (ModuleType, type, FunctionType)
# NumPy takes 128 bits from the system for an unseeded generator; people choose smaller seeds.
_LARGEST_CHOSEN_SEED = 1 << 96


def class_name(value: object) -> str:
    return f"{module_of(type(value))}.{type(value).__qualname__}"


def without_step(value: Any) -> Any:
    """The function of a step or a pipeline. Their options never count."""
    while module_of(type(value)).startswith("stepwell.") and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    return value


def look_up(namespace: dict[str, Any] | None, qualname: str) -> Any:
    """What a dotted name leads to, through classes only, or MISSING."""
    first, *rest = qualname.split(".")
    found = (namespace or {}).get(first, MISSING)
    for name in rest:
        found = vars(found).get(name, MISSING) if issubclass(type(found), type) else MISSING
    return without_step(found)


def is_unrepeatable_generator(value: Any) -> bool:
    """Whether this is a random generator whose state may differ from process to process."""
    bases = {f"{module_of(base).partition('.')[0]}.{base.__name__}" for base in type(value).__mro__}
    if "random.Random" in bases:
        return True  # one that has a seed counts by its state as well
    if not bases & {"numpy.Generator", "numpy.RandomState", "numpy.BitGenerator"}:
        return False
    bits = getattr(value, "_bit_generator", value)
    entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy > _LARGEST_CHOSEN_SEED


def held_objects(
    value: object, limit: int, closed: Callable[[object], bool] = lambda _: False
) -> Iterator[Any]:
    """A value and up to `limit` objects inside it, but none inside code, loggers or `closed`."""
    queue, seen = [value], {id(value)}
    for each in queue:
        yield each
        if issubclass(type(each), _CODE) or nature(type(each)) == "logger" or closed(each):
            continue
        inner = [*each, *each.values()] if type(each) is dict else gc.get_referents(each)
        for child in inner[: max(0, limit - len(queue))]:
            if id(child) not in seen:
                seen.add(id(child))
                queue.append(child)


def descriptors_in(value: object) -> Iterator[int]:
    """The open files and sockets that a value holds, but for the standard streams."""
    for each in held_objects(value, 5_000):
        if nature(type(each)) in ("file handle", "connection"):
            with suppress(Exception):  # closed, or a kind that has no descriptor
                if (number := each.fileno()) > 2:
                    yield number


def texts_in(value: object) -> Iterator[str]:
    """The first strings and paths in a value."""
    queue = [value]
    for each in queue:
        if type(each) is str:
            yield each
        elif class_name(each).startswith("pathlib"):
            yield os.fspath(each)  # type: ignore[call-overload]
        elif len(queue) < 1_000 and not issubclass(type(each), _CODE) and not nature(type(each)):
            inner = list(each.values()) if type(each) is dict else gc.get_referents(each)
            queue += inner[:1_000] if _is_plain_holder(each) else ()


def path_like(strings: Iterator[str]) -> Iterator[str]:
    """Of these strings and the quoted pieces in them, those that a path could be."""
    for text in strings:
        pieces = re.findall(r"""["']([^"'\n]{1,255})["']""", text[:10_000])
        for piece in (text, *pieces):
            if 0 < len(piece) <= 1024 and "\n" not in piece and "\0" not in piece:
                yield piece


def _is_plain_holder(value: object) -> bool:
    return not class_name(value).startswith(("pandas", "numpy", "torch", "stepwell"))
