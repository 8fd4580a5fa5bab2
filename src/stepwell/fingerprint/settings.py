"""The process-wide state of libraries that changes what code computes: seeds and options."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stepwell.fingerprint.files import digest_bytes
from stepwell.model.entropy import random_was_seeded

# PyTorch's own seeds are far larger than those that people choose.
_LARGEST_CHOSEN_SEED = 2**32
_SCREEN = ("backend", "backend_fallback")  # Matplotlib's choice of one changes no result


def numpy_was_seeded(random: Any) -> bool:
    # Seeding the global generator drops the entropy that it was made from.
    return random.mtrand._rand._bit_generator._seed_seq is None


def torch_was_seeded(torch: Any) -> bool:
    return bool(torch.default_generator.initial_seed() < _LARGEST_CHOSEN_SEED)


def _numpy_generator(random: Any) -> object:
    state = random.get_state(legacy=False)
    return (state, state["state"]["key"].tobytes()) if numpy_was_seeded(random) else None


def _torch_options(torch: Any) -> object:
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    return torch.get_default_dtype(), torch.get_float32_matmul_precision(), modes


def _decimal_options(decimal: Any) -> object:
    context = decimal.getcontext().copy()
    context.clear_flags()
    return context


_Readers = dict[str, Callable[[Any], object]]
# By module. A generator that nobody seeded gives None.
_GENERATORS: _Readers = {
    "random": lambda random: random.getstate() if random_was_seeded() else None,
    "numpy.random": _numpy_generator,
    "torch": lambda torch: torch.get_rng_state().tolist() if torch_was_seeded(torch) else None,
}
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
    """Gives, once it ends, parts of a code print for the seeds and options set meanwhile."""
    parts: dict[str, str] = {}
    generators, options = _digests(_GENERATORS), _digests(_OPTIONS)
    yield parts
    for name, digest in _digests(_GENERATORS).items():
        if generators.get(name) != digest:
            parts[f"global:{name}.<seed>"] = digest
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
