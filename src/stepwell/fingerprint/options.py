"""The options of libraries that change what code computes.

Those of the standard library are handled here, and adapters handle the others.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from stepwell.fingerprint.files import digest_bytes
from stepwell.libraries import adapter_for, loaded_adapters
from stepwell.libraries.interface import OptionAccess, OptionValues

_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_LOCALE_CATEGORIES = ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")


def _decimal_options(context: Any) -> OptionValues:
    # Its table of traps is slow to go through, and each item of a map reads the options.
    traps = sorted(repr(context).rpartition("[")[2].rstrip("])").replace(",", "").split())
    return {name: getattr(context, name) for name in _DECIMAL_FIELDS} | {"traps": traps}


def _write_decimal(decimal: Any, options: OptionValues) -> None:
    context = decimal.getcontext()
    for name, value in options.items():
        if name == "traps":
            value = {each: each.__name__ in value for each in context.traps}
        setattr(context, name, value)


def _locale_options(locale: Any) -> OptionValues:
    return {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE_CATEGORIES}


def _write_locale(locale: Any, options: OptionValues) -> None:
    for name, value in options.items():
        locale.setlocale(getattr(locale, name), value)


_STANDARD = {
    "csv": OptionAccess(
        lambda csv: {"limit": csv.field_size_limit()},
        lambda _: {"limit": 128 * 1024},
        lambda csv, options: csv.field_size_limit(options["limit"]),
    ),
    "locale": OptionAccess(
        _locale_options, lambda _: dict.fromkeys(_LOCALE_CATEGORIES, "C"), _write_locale
    ),
    "decimal": OptionAccess(
        lambda decimal: _decimal_options(decimal.getcontext()),
        lambda decimal: _decimal_options(decimal.DefaultContext),
        _write_decimal,
    ),
}


def has_options(library: str) -> bool:
    return library in _STANDARD or adapter_for(library).options is not None


def _access(library: str) -> OptionAccess:
    return adapter_for(library).options or _STANDARD[library]


def read_options() -> dict[str, OptionValues]:
    """Return the options of each loaded library, as they now are."""
    found = {}
    loaded = {name: each.options for name, each in loaded_adapters().items()}
    for name, access in (_STANDARD | loaded).items():
        if access and name in sys.modules:
            # It may be another version, a namesake, or in the middle of its import.
            with suppress(AttributeError, LookupError, RuntimeError):
                found[name] = access.read(sys.modules[name])
    return found


def default_options(library: str) -> OptionValues:
    """Return the options that a loaded library had after its import."""
    return _access(library).defaults(sys.modules[library])


def write_options(library: str, options: OptionValues) -> None:
    _access(library).write(import_module(library), options)


def _significant(library: str, options: OptionValues) -> OptionValues:
    """Copy the options that can change a result. A list among them may be changed in place."""
    cosmetic = _access(library).cosmetic
    return {
        name: each.copy() if type(each) is list else each
        for name, each in options.items()
        if name not in cosmetic
    }


def option_parts(changes: Mapping[str, OptionValues]) -> dict[str, str]:
    """Return the parts of a code print that stand for these changes, which are by library."""
    parts = {}
    for library in filter(has_options, changes):
        if options := sorted(_significant(library, changes[library]).items()):
            text = re.sub(" at 0x[0-9a-f]+", "", ascii(options))
            parts[f"global:{library}.<options>"] = digest_bytes(text.encode())
    return parts


@contextmanager
def settings_made() -> Iterator[dict[str, str]]:
    """Yield a dict that gets the parts of a code print for the options that are set meanwhile."""
    parts: dict[str, str] = {}
    before = read_options()
    yield parts
    changes = {}
    for library, options in read_options().items():
        old = before.get(library) or default_options(library)
        changes[library] = {name: each for name, each in options.items() if old.get(name) != each}
    parts |= option_parts(changes)


def library_options() -> dict[str, OptionValues]:
    """Return the options of each loaded library, for comparing them with a later state."""
    return {name: _significant(name, each) for name, each in read_options().items()}
