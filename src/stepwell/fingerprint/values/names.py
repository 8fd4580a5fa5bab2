"""What classes and functions are called, and whose they are."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Literal, TypeVar

Origin = Literal["python", "library", "project"]
_T = TypeVar("_T")

_MAIN = ("__main__", "__mp_main__")
# The modules that compiled extensions name for their plumbing. They exist nowhere on disk.
_BINDING_RUNTIMES = ("_cython_", "pybind11_builtins", "nanobind")
_GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))
_IMMUTABLE_TYPE = 1 << 8
_STDLIB = os.path.dirname(os.__file__) + os.sep


def per_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Remember what a function says of each class."""
    return lru_cache(maxsize=4096)(function)


def main_name() -> str:
    """The name that the running script would have if it were imported."""
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    path = getattr(main, "__file__", None)
    return os.path.splitext(os.path.basename(path))[0] if path else "__main__"


def module_of(definition: object) -> str:
    module = getattr(definition, "__module__", None)
    return module if isinstance(module, str) else ""


def portable_name(module: str) -> str:
    return main_name() if module in _MAIN else module


def look_up(module: str, qualname: str) -> object:
    """What a name means in a module that is already loaded, or None."""
    found: object = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def is_importable(definition: object) -> bool:
    """Whether a class or function can be found again by its name."""
    qualname = getattr(definition, "__qualname__", None)
    return isinstance(qualname, str) and look_up(module_of(definition), qualname) is definition


def is_compiled(kind: type) -> bool:
    """Whether a class is written in C, so that nothing can be set on it."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def global_generator(value: object) -> str | None:
    """The name of the process's own source of randomness, if this is it.

    `random.choice` and SciPy's distributions hold one. They mean whichever process they are in,
    not the state that its generator happens to have.
    """
    for module, name in _GLOBAL_GENERATORS:
        if look_up(module, name) is value:
            return f"{module}:{name}"
    return None


def lineage(kind: type) -> Iterator[str]:
    """The names of a class and its bases, which identify it without importing its library.

    Libraries move classes between their private modules, so only the top package is named.
    """
    for base in kind.__mro__:
        package = module_of(base).partition(".")[0]
        if origin(module_of(base)) != "project":
            yield f"{package}.{base.__name__}"


def origin(module: str) -> Origin:
    """Who wrote a module. Stepwell goes with Python: neither is tracked as code or as a library."""
    package = module.partition(".")[0]
    loaded = sys.modules.get(module) or sys.modules.get(package)
    path = getattr(loaded, "__file__", None) or getattr(sys.modules.get(package), "__file__", None)
    return _origin(package, path if isinstance(path, str) else "")


@cache
def _origin(package: str, path: str) -> Origin:
    if package == "stepwell" or package.startswith(_BINDING_RUNTIMES):
        return "python"
    if package in _MAIN:
        return "project"
    if "/site-packages/" in path or "/dist-packages/" in path:
        return "library"
    # A project may have a module with the name of a standard one, such as `code` or `statistics`.
    standard = not path or path.startswith(_STDLIB) or "/lib-dynload/" in path
    return "python" if package in sys.stdlib_module_names and standard else "project"
