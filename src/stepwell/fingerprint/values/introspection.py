"""Questions about live objects: what they hold, and what kind of thing they are."""

import gc
import inspect
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from stepwell.fingerprint.values.names import (
    SCALARS,
    lineage,
    look_up,
    main_name,
    module_of,
    origin,
    per_class,
    portable_name,
)
from stepwell.libraries import adapter_for, traits_of
from stepwell.model.sharing import CLOSURE

MISSING: Any = object()
# A class keeps its annotations, the function that makes them and that one's namespace under these.
ANNOTATION_ENTRIES = frozenset(
    {"__annotations__", "__annotations_cache__", "__annotate__", "__annotate_func__"}
    | {"__classdictcell__"}
)
_CODE = (ModuleType, type, FunctionType)
_MOST_TEXTS = 1000

# The state of these classes of the standard library lies outside them, so they are no data.
_OPAQUE = {
    "logger": "logging.Logger logging.LoggerAdapter logging.Handler",
    "lock": "_thread.lock _thread.RLock threading._RLock threading.Condition threading.Semaphore"
    " multiprocessing.SemLock multiprocessing.Condition asyncio.Lock asyncio.Semaphore"
    " asyncio.Condition",
    "thread or process": "threading.Thread multiprocessing.BaseProcess subprocess.Popen",
    "signal between threads": "threading.Event threading.Barrier multiprocessing.Event"
    " multiprocessing.Barrier asyncio.Event",
    "thread's own state": "_thread._local _contextvars.ContextVar",
    "queue": "queue.Queue _queue.SimpleQueue asyncio.Queue multiprocessing.Queue"
    " multiprocessing.SimpleQueue",
    "executor": "concurrent.Executor multiprocessing.Pool asyncio.AbstractEventLoop",
    "pending result": "concurrent.Future _asyncio.Future",
    "generator": "builtins.generator builtins.coroutine builtins.async_generator",
    "file handle": "_io._IOBase mmap.mmap tempfile._TemporaryFileWrapper zipfile.ZipFile"
    " tarfile.TarFile shelve.Shelf",
    "native library": "ctypes.CDLL",
    "temporary folder": "tempfile.TemporaryDirectory",
    "connection": "_socket.socket _ssl._SSLContext http.HTTPConnection"
    " multiprocessing._ConnectionBase multiprocessing.BaseProxy sqlite3.Connection sqlite3.Cursor",
    "view of data kept elsewhere": "os._Environ random.SystemRandom",
}
_NATURES: dict[str, str | None] = {
    **{name: nature for nature, names in _OPAQUE.items() for name in names.split()},
    "_io.BytesIO": None,
    "_io.StringIO": None,
}


@per_class
def nature(kind: type) -> str | None:
    """Say what a class's instances are, such as "connection". It is None if they are data."""
    standard = (_NATURES[name] for name in lineage(kind) if name in _NATURES)
    return traits_of(kind).opaque or next(standard, None)


def global_generator(value: object) -> str | None:
    """Name the process's own source of randomness as `module:name`, if this is it.

    `random.choice` and SciPy's distributions hold one. They mean whichever process they are in,
    and not the state that its generator happens to have.
    """
    if value is vars(random)["_inst"]:
        return "random:_inst"
    if traits_of(type(value)).generator:
        for kind in adapter_for(module_of(type(value))).global_generators:
            if kind.stands_for_process and look_up(*kind.home) is value:
                return ":".join(kind.home)
    return None


def reachable(
    roots: Iterable[object], inside: Callable[[Any, int], Iterable[object]]
) -> Iterator[Any]:
    """Yield the roots and all that they lead to, once each and nearest first.

    `inside` gives the objects to follow from one. It is also told how many have been found.
    """
    queue = list(roots)
    seen = set(map(id, queue))
    for each in queue:
        yield each
        for child in inside(each, len(queue)):
            if id(child) not in seen:
                seen.add(id(child))
                queue.append(child)


def held_objects(
    value: object, limit: int, closed: Callable[[object], bool] = lambda _: False
) -> Iterator[Any]:
    """Yield a value and up to `limit` objects in it, but none inside code, loggers or `closed`."""

    def inside(each: Any, found: int) -> Iterable[object]:
        if issubclass(type(each), _CODE) or nature(type(each)) == "logger" or closed(each):
            return ()
        inner = [*each, *each.values()] if type(each) is dict else gc.get_referents(each)
        return inner[: max(0, limit - found)]

    return reachable([value], inside)


def texts_in(value: object) -> Iterator[str]:
    """Yield the first strings and paths in a value."""

    def inside(each: Any, found: int) -> Iterable[object]:
        if found >= _MOST_TEXTS or not _may_hold_texts(type(each)):
            return ()
        return (list(each.values()) if type(each) is dict else gc.get_referents(each))[:_MOST_TEXTS]

    for each in reachable([value], inside):
        if type(each) is str or module_of(type(each)).startswith("pathlib"):
            yield os.fspath(each)


@per_class
def _may_hold_texts(kind: type) -> bool:
    module = module_of(kind)
    if kind in SCALARS or issubclass(kind, _CODE) or nature(kind):
        return False
    return not (module.startswith(("pathlib", "stepwell")) or adapter_for(module).has_bulk_objects)


def annotations_of(definition: Any) -> dict[str, object]:
    """Return a class's or function's annotations. A name that isn't defined comes as text."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        try:
            return get_annotations(definition)
        except Exception:  # The annotations are the user's code.
            return get_annotations(definition, format=Format.STRING)
    if isinstance(definition, type):
        found = vars(definition).get("__annotations__")
    else:
        found = definition.__annotations__
    return dict(found) if isinstance(found, dict) else {}


def make_annotations_readable(function: FunctionType) -> None:
    """Let a function be pickled by value although its annotations name what isn't defined.

    From Python 3.14 on, reading such annotations raises. They are replaced by their text.
    """
    try:
        function.__annotations__  # noqa: B018
    except Exception:  # The annotations are the user's code.
        function.__annotations__ = annotations_of(function)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield this code, and that of all the functions and classes in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def cells_of(function: FunctionType) -> dict[str, Any]:
    """Return the values of a function's closure, by their names."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It isn't assigned yet.
            cells[name] = cell.cell_contents
    return cells


def given_name(function: FunctionType) -> str:
    """Return the name that a function was given afterwards, which may label its results."""
    return "" if function.__name__ == function.__code__.co_name else function.__name__


def namespace_of(module: str, function: object) -> dict[str, Any]:
    """Return a module's globals. A function that came by value has its own copy of them."""
    own: dict[str, Any] = getattr(function, "__globals__", {})
    if portable_name(own.get("__name__", "")) == module:
        return own
    is_script = module not in sys.modules and module == main_name()
    return getattr(sys.modules.get("__main__" if is_script else module), "__dict__", {})


def global_value(dotted: str, function: object) -> object:
    """Return the global that a code print calls by this name, or MISSING."""
    module, _, name = dotted.rpartition(".")
    return namespace_of(module, function).get(name, MISSING)


def closure_of(function: Any) -> dict[str, CellType]:
    """Return the variables that a project's function shares with the one around it, by subject."""
    function = inspect.unwrap(function)
    if type(function) is not FunctionType or not function.__closure__:
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {CLOSURE + n: c for n, c in cells} if origin(module_of(function)) == "project" else {}
