"""Replaces functions in a way that can be undone, also where project code already holds them."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from .recorder import recorder

_MISSING = object()


class Hooked:
    """Stands in for a built-in function. Like one, it doesn't bind, and it can be pickled."""

    def __init__(self, original: Any, before: Callable[..., object]) -> None:
        self.__wrapped__ = original
        self._before = before

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.listening():
            recorder.run(self._before, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__  # for `in os.supports_dir_fd`

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        module = self.__wrapped__.__module__
        return resolve_name, (f"{'os' if module == 'posix' else module}:{self.__name__}",)


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any]] = []
        self._swaps: list[tuple[Any, Any]] = []
        self._waiting: dict[str, Callable[[ModuleType], None]] = {}

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._undo.append((owner, name, vars(owner).get(name, _MISSING)))
        _assign(owner, name, value)

    def precede(self, module: ModuleType, name: str, before: Callable[..., object]) -> None:
        """Have a built-in function call `before` first, with the same arguments."""
        hooked = Hooked(getattr(module, name), before)
        self.replace(module, name, hooked)
        self.swap(hooked.__wrapped__, hooked)

    def silence(self, owner: Any, name: str) -> None:
        """Nothing that this function does is a read."""
        original = getattr(owner, name, None)
        if original is None:
            return

        def silenced(*args: Any, **kwargs: Any) -> Any:
            with recorder:
                return original(*args, **kwargs)

        self.replace(owner, name, silenced)

    def swap(self, original: Any, substitute: Any) -> None:
        """Have `rebind` exchange these two."""
        self._swaps.append((original, substitute))

    def once_imported(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._waiting[name] = patch
        if name in sys.modules:
            self.imported(name)

    def imported(self, name: str) -> None:
        patch = self._waiting.pop(name, None)
        if patch is not None:
            patch(sys.modules[name])

    def rebind(self) -> None:
        """Reach names that were bound before the hooks, as by `from time import strftime`."""
        _exchange(dict(self._swaps))

    def undo(self) -> None:
        for owner, name, value in reversed(self._undo):
            _assign(owner, name, value)
        _exchange({substitute: original for original, substitute in self._swaps})


def _assign(owner: Any, name: str, value: Any) -> None:
    try:
        if value is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    except TypeError:
        # A built-in class. A subclass in its place would change the type of its values.
        namespace = gc.get_referents(vars(owner))[0]
        namespace[name] = value
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()


def project_modules() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType:  # looking into a lazy module would load it
            file = module.__dict__.get("__file__")
            if recorder.is_project(file) if isinstance(file, str) else name == "__main__":
                yield module.__dict__


def _exchange(swaps: dict[Any, Any]) -> None:
    def substitute(value: Any) -> Any:
        kind = type(value)
        if kind in (BuiltinFunctionType, Hooked) or (
            kind is MethodType and type(value.__self__) is type
        ):
            return swaps.get(value)
        return None

    for namespace in project_modules():
        for name, value in list(namespace.items()):
            if (new := substitute(value)) is not None:
                namespace[name] = new
            elif issubclass(type(value), type):
                _exchange_factories(vars(value).get("__init__"), substitute)


def _exchange_factories(init: object, substitute: Callable[[Any], Any]) -> None:
    """A dataclass keeps each `default_factory` in the closure of its `__init__`."""
    if type(init) is FunctionType and init.__code__.co_filename == "<string>":
        for cell in init.__closure__ or ():
            for content in gc.get_referents(cell):
                if (new := substitute(content)) is not None:
                    cell.cell_contents = new
