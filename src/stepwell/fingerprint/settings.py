"""The options of libraries that change what code computes. Each library has one adapter."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from importlib import import_module
from operator import getitem
from typing import Any, NamedTuple

from stepwell.fingerprint.files import digest_bytes

Options = dict[str, Any]

_SCREEN = "backend"  # Matplotlib's choice of one changes no result
_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_LOCALE_CATEGORIES = ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")
_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY_PRINTING = {
    "edgeitems": 3,
    "threshold": 1000,
    "floatmode": "maxprec",
    "precision": 8,
    "suppress": False,
    "linewidth": 75,
    "nanstr": "nan",
    "infstr": "inf",
    "sign": "-",
    "formatter": None,
    "legacy": False,
}
_pandas_seen: list[Options] = [{}, {}]  # the latest options, as a tree and by name


class _Adapter(NamedTuple):
    read: Callable[[Any], Options]
    defaults: Callable[[Any], Options]
    write: Callable[[Any, Options], object]  # gets only the options that are to change


def _decimal_options(context: Any) -> Options:
    # Its table of traps is slow to go through, and each item of a map reads the options.
    traps = sorted(repr(context).rpartition("[")[2].rstrip("])").replace(",", "").split())
    return {name: getattr(context, name) for name in _DECIMAL_FIELDS} | {"traps": traps}


def _write_decimal(decimal: Any, options: Options) -> None:
    context = decimal.getcontext()
    for name, value in options.items():
        if name == "traps":
            value = {each: each.__name__ in value for each in context.traps}
        setattr(context, name, value)


def _matplotlib_options(parameters: Any) -> Options:
    found = dict(dict.items(parameters))
    del found["backend_fallback"]
    # Any other backend belongs to the screen or the notebook of one process.
    found[_SCREEN] = "agg" if str(found[_SCREEN]).lower() == "agg" else None
    return found


def _write_matplotlib(matplotlib: Any, options: Options) -> None:
    matplotlib.rcParams.update({name: each for name, each in options.items() if name != _SCREEN})
    if options.get(_SCREEN):
        matplotlib.use(options[_SCREEN])


def _numpy_options(numpy: Any) -> Options:
    printing = numpy.get_printoptions()
    return {**numpy.geterr(), **{name: printing[name] for name in _NUMPY_PRINTING}}


def _write_numpy(numpy: Any, options: Options) -> None:
    options = _numpy_options(numpy) | options
    numpy.seterr(**{name: options[name] for name in _NUMPY_ERRORS})
    numpy.set_printoptions(**{name: options[name] for name in _NUMPY_PRINTING})


def _pandas_options(pandas: Any) -> Options:
    config = pandas._config.config
    tree = config._global_config
    # It is asked at each call of a body, and comparing is far quicker than flattening.
    if tree != _pandas_seen[0]:
        names = config._registered_options
        _pandas_seen[:] = _branches(tree), {n: reduce(getitem, n.split("."), tree) for n in names}
    return dict(_pandas_seen[1])


def _branches(tree: Options) -> Options:
    return {name: _branches(each) if type(each) is dict else each for name, each in tree.items()}


def _pandas_defaults(pandas: Any) -> Options:
    return {name: each.defval for name, each in pandas._config.config._registered_options.items()}


def _torch_options(torch: Any) -> Options:
    return {
        "dtype": torch.get_default_dtype(),
        "device": str(torch.get_default_device()) if torch._C._len_torch_function_stack() else None,
        "precision": torch.get_float32_matmul_precision(),
        "grad": torch.is_grad_enabled(),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
    }


def _torch_defaults(torch: Any) -> Options:
    modes = {"grad": True, "deterministic": (False, False)}
    return {"dtype": torch.float32, "device": None, "precision": "highest", **modes}


def _write_torch(torch: Any, options: Options) -> None:
    setters = {
        "dtype": torch.set_default_dtype,
        "device": torch.set_default_device,
        "precision": torch.set_float32_matmul_precision,
        "grad": torch.set_grad_enabled,
        "deterministic": lambda on: torch.use_deterministic_algorithms(on[0], warn_only=on[1]),
    }
    for name, value in options.items():
        setters[name](value)


def _locale_options(locale: Any) -> Options:
    return {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE_CATEGORIES}


_ADAPTERS = {
    "csv": _Adapter(
        lambda csv: {"limit": csv.field_size_limit()},
        lambda _: {"limit": 128 * 1024},
        lambda csv, options: csv.field_size_limit(options["limit"]),
    ),
    "locale": _Adapter(
        _locale_options,
        lambda _: dict.fromkeys(_LOCALE_CATEGORIES, "C"),
        lambda locale, options: [
            locale.setlocale(getattr(locale, n), v) for n, v in options.items()
        ],
    ),
    "decimal": _Adapter(
        lambda decimal: _decimal_options(decimal.getcontext()),
        lambda decimal: _decimal_options(decimal.DefaultContext),
        _write_decimal,
    ),
    "matplotlib": _Adapter(
        lambda matplotlib: _matplotlib_options(matplotlib.rcParams),
        lambda matplotlib: _matplotlib_options(matplotlib.rcParamsOrig),
        _write_matplotlib,
    ),
    "numpy": _Adapter(_numpy_options, lambda _: _NUMPY_ERRORS | _NUMPY_PRINTING, _write_numpy),
    "pandas": _Adapter(
        _pandas_options,
        _pandas_defaults,
        lambda pandas, options: [pandas.set_option(*each) for each in options.items()],
    ),
    "sklearn": _Adapter(
        lambda sklearn: sklearn.get_config(),
        lambda sklearn: dict(sklearn._config._global_config),
        lambda sklearn, options: sklearn.set_config(**options),
    ),
    "torch": _Adapter(_torch_options, _torch_defaults, _write_torch),
}
LIBRARIES = frozenset(_ADAPTERS)


def read_options() -> dict[str, Options]:
    """Return the options of each loaded library, as they now are."""
    found = {}
    for name, adapter in _ADAPTERS.items():
        if name in sys.modules:
            # It may be another version, a namesake, or in the middle of its import.
            with suppress(AttributeError, LookupError, RuntimeError):
                found[name] = adapter.read(sys.modules[name])
    return found


def default_options(library: str) -> Options:
    """Return the options that a loaded library had after its import."""
    return _ADAPTERS[library].defaults(sys.modules[library])


def write_options(library: str, options: Options) -> None:
    _ADAPTERS[library].write(import_module(library), options)


def option_parts(changes: Mapping[str, Options]) -> dict[str, str]:
    """Return the parts of a code print that stand for these changes, which are by library."""
    parts = {}
    for library in LIBRARIES.intersection(changes):
        if options := sorted(each for each in changes[library].items() if each[0] != _SCREEN):
            text = re.sub(" at 0x[0-9a-f]+", "", ascii(options))
            parts[f"global:{library}.<options>"] = digest_bytes(text.encode())
    return parts


@contextmanager
def settings_made() -> Iterator[dict[str, str]]:
    """Gives, once it ends, parts of a code print for the options set meanwhile."""
    parts: dict[str, str] = {}
    before = read_options()
    yield parts
    changes = {}
    for library, options in read_options().items():
        old = before.get(library) or default_options(library)
        changes[library] = {name: each for name, each in options.items() if old.get(name) != each}
    parts |= option_parts(changes)


def library_options() -> dict[str, Options]:
    """Return the options of each loaded library, for comparing them with a later state."""
    found = read_options()
    if options := found.get("matplotlib"):  # its lists may be changed in place
        del options[_SCREEN]
        options |= {name: each.copy() for name, each in options.items() if type(each) is list}
    return found
