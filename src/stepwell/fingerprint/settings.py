"""The process-wide state of libraries that changes what code computes: their options."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stepwell.fingerprint.files import digest_bytes

_SCREEN = ("backend", "backend_fallback")  # Matplotlib's choice of one changes no result


def _torch_options(torch: Any) -> object:
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    return torch.get_default_dtype(), torch.get_float32_matmul_precision(), modes


def _decimal_options(decimal: Any) -> object:
    context = decimal.getcontext().copy()
    context.clear_flags()
    return context


_Readers = dict[str, Callable[[Any], object]]
_OPTIONS: _Readers = {
    "decimal": _decimal_options,
    "matplotlib": lambda mpl: [each for each in dict.items(mpl.rcParams) if each[0] not in _SCREEN],
    "numpy": lambda numpy: (numpy.geterr(), numpy.get_printoptions()),
    "pandas": lambda pandas: pandas._config.config._global_config,
    "sklearn": lambda sklearn: sklearn.get_config(),
    "torch": _torch_options,
}


@contextmanager
def settings_made() -> Iterator[dict[str, str]]:
    """Gives, once it ends, parts of a code print for the options set meanwhile."""
    parts: dict[str, str] = {}
    options = _digests(_OPTIONS)
    yield parts
    for name, digest in _digests(_OPTIONS).items():
        if options.get(name, digest) != digest:
            parts[f"global:{name}.<options>"] = digest


def library_options() -> dict[str, str]:
    """As they now are, by library."""
    return _texts(_OPTIONS)


def _digests(readers: _Readers) -> dict[str, str]:
    return {
        name: digest_bytes(re.sub(" at 0x[0-9a-f]+", "", text).encode())
        for name, text in _texts(readers).items()
    }


def _texts(readers: _Readers) -> dict[str, str]:
    found = {}
    for name, reader in readers.items():
        if name in sys.modules:
            with suppress(AttributeError, LookupError):  # another version, or a namesake
                if (state := reader(sys.modules[name])) is not None:
                    found[name] = ascii(state)
    return found
