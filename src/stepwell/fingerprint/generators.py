"""The random generators of Python, NumPy and PyTorch: finding them, and reading and setting them.

No library is imported here. One that the project hasn't loaded has no generators.
"""

import ctypes
import gc
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from blake3 import blake3

from stepwell.fingerprint.values.names import global_generator, module_of, origin
from stepwell.model.entropy import random_was_seeded, unseed_random

_POOL_WORDS = 624  # of a Mersenne Twister
_TWISTER_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_LARGEST_BLOCK = 22  # as a power of two; a generator that has drawn more passes for a seeded one
_ARRAY_SEEDED = 0x80000000  # the first word of a pool that was made from an array of seeds
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
# Searching the project's globals stops here, as they may hold a whole data set.
_MOST_SEARCHED = 200_000


class Generator(ABC):
    """One source of random numbers. Its state is plain data, which compares and goes into JSON."""

    def __init__(self, source: Any) -> None:
        self.source = source

    @abstractmethod
    def state(self) -> Any: ...

    @abstractmethod
    def restore(self, state: Any) -> None: ...

    @abstractmethod
    def reseed(self, entropy: bytes) -> None:
        """Start a stream that follows from the entropy alone."""

    def mark(self) -> object:
        """Something that differs after a draw. It holds only while there is no spare number."""
        return self.state()

    def may_have_drawn_elsewhere(self) -> bool:
        """Whether its seed may have been used in a way that its state doesn't show."""
        return False


class GlobalGenerator(Generator):
    """The generator behind a library's module-level functions."""

    @abstractmethod
    def is_seeded(self) -> bool: ...

    @abstractmethod
    def is_fresh(self) -> bool:
        """Whether it has been seeded, and nothing has drawn from it since."""

    @abstractmethod
    def unseed(self) -> None:
        """Give it a new state from the system, as a new process would."""


@lru_cache(maxsize=64)
def _memory(address: int, size: int) -> Any:
    """A view of a generator's pool, as asking for its state takes longer than a brief task."""
    return (ctypes.c_char * size).from_address(address)


class _Python(Generator):
    def state(self) -> Any:
        return random.Random.getstate(self.source)

    def restore(self, state: Any) -> None:
        version, pool, gauss = state
        random.Random.setstate(self.source, (version, tuple(pool), gauss))

    def reseed(self, entropy: bytes) -> None:
        random.Random.seed(self.source, int.from_bytes(entropy))

    def mark(self) -> object:
        return _memory(id(self.source) + object.__basicsize__, _TWISTER_BYTES).raw


class _GlobalPython(_Python, GlobalGenerator):
    def is_seeded(self) -> bool:
        return random_was_seeded()

    def is_fresh(self) -> bool:
        first, *_, position = self.state()[1]
        return bool(first == _ARRAY_SEEDED and position == _POOL_WORDS)

    def unseed(self) -> None:
        unseed_random()


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(each) for name, each in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _numpy_state(bits: Any, entropy: bytes) -> dict[str, Any]:
    if type(bits).__name__ != "MT19937":
        return dict(type(bits)(int.from_bytes(entropy)).state)
    # NumPy's own way to fill the pool takes longer than a brief item of a map.
    words = memoryview(blake3(entropy).digest(4 * _POOL_WORDS)).cast("I").tolist()
    return {"bit_generator": "MT19937", "state": {"key": words, "pos": _POOL_WORDS}}


class _NumpyBits(Generator):
    """A `BitGenerator`, which holds all the state of a `numpy.random.Generator`."""

    def state(self) -> Any:
        return _plain(self.source.state)

    def restore(self, state: Any) -> None:
        self.source.state = state

    def reseed(self, entropy: bytes) -> None:
        self.source.state = _numpy_state(self.source, entropy)


class _NumpySequence(Generator):
    """A `SeedSequence`, of which only the count of spawned children ever changes."""

    def state(self) -> Any:
        return _plain(self.source.state)

    def restore(self, state: Any) -> None:
        self.source.__init__(**state)

    def reseed(self, entropy: bytes) -> None:
        count = int.from_bytes(entropy[:4]) >> 1  # leaves room to count on within 32 bits
        self.source.__init__(**{**self.source.state, "n_children_spawned": count})


class _NumpyLegacy(Generator):
    """A `RandomState`, which keeps a spare normal number beside its `BitGenerator`."""

    def state(self) -> Any:
        return _plain(self.source.get_state(legacy=False))

    def restore(self, state: Any) -> None:
        self.source.set_state(state)

    def reseed(self, entropy: bytes) -> None:
        state = _numpy_state(self.source._bit_generator, entropy)
        self.source.set_state({**state, "has_gauss": 0, "gauss": 0.0})

    def mark(self) -> object:
        bits = self.source._bit_generator
        if type(bits).__name__ != "MT19937":
            return self.state()
        return _memory(bits.ctypes.state_address, 4 * (_POOL_WORDS + 1)).raw


class _GlobalNumpy(_NumpyLegacy, GlobalGenerator):
    # NumPy takes 128 bits from the system, and people choose smaller seeds.
    _LARGEST_CHOSEN_SEED = 1 << 96

    def restore(self, state: Any) -> None:
        if self._system_entropy() is not None:
            self.source._bit_generator.__init__(0)
        super().restore(state)

    def is_seeded(self) -> bool:
        # `seed` drops the entropy that the generator was made from, and `set_state` doesn't.
        entropy = self._system_entropy()
        return not (entropy and _follows_from(self.source._bit_generator, entropy, self.mark()))

    def _system_entropy(self) -> int | None:
        entropy = getattr(self.source._bit_generator._seed_seq, "entropy", None)
        is_large = isinstance(entropy, int) and entropy >= self._LARGEST_CHOSEN_SEED
        return entropy if is_large else None

    def is_fresh(self) -> bool:
        pool = self.state()["state"]
        if pool.get("pos") != _POOL_WORDS:
            return False
        first, second = pool["key"][:2]
        return bool(
            first == _ARRAY_SEEDED or second == (1812433253 * (first ^ first >> 30) + 1) % 2**32
        )

    def unseed(self) -> None:
        self.source._bit_generator.__init__()
        self.source.set_state({**self.source._bit_generator.state, "has_gauss": 0, "gauss": 0.0})


_last_answer: tuple[object, bool] = None, False


def _follows_from(bits: Any, entropy: int, mark: object) -> bool:
    """Whether drawing alone has brought a `BitGenerator` from its entropy to its state."""
    global _last_answer
    if _last_answer[0] != (entropy, mark):
        original, copy = type(bits)(entropy), type(bits)(0)
        copy.state = bits.state
        first, second = copy.random_raw(2)
        blocks = (original.random_raw(1 << size) for size in range(10, _LARGEST_BLOCK))
        is_found = any(((each[:-1] == first) & (each[1:] == second)).any() for each in blocks)
        _last_answer = (entropy, mark), is_found
    return _last_answer[1]


class _Torch(Generator):
    # Where the state that checkpoints hold has the position and the pool, in words of 8 bytes.
    _POSITION = slice(16, 24)
    _POOL = slice(24, 24 + 8 * _POOL_WORDS)

    def state(self) -> Any:
        return self.source.get_state().tolist()

    def restore(self, state: Any) -> None:
        torch = sys.modules["torch"]
        self.source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def reseed(self, entropy: bytes) -> None:
        if self.source.device.type != "cpu":
            self.source.manual_seed(int.from_bytes(entropy[:7]))
            return
        # Only 32 bits of a seed would count, which is too few for a large map.
        state = bytearray(self.source.manual_seed(self.source.initial_seed()).get_state().tolist())
        state[self._POOL] = blake3(entropy).digest(8 * _POOL_WORDS)
        _Torch.restore(self, state)


class _GlobalTorch(_Torch, GlobalGenerator):
    """The CPU's generator. Those of the GPUs follow it, as they do for `torch.manual_seed`."""

    # PyTorch takes at least 53 bits from the system, and people choose smaller seeds.
    _LARGEST_CHOSEN_SEED = 1 << 32

    def restore(self, state: Any) -> None:
        super().restore(state)
        self._seed_devices(self.source.initial_seed())

    def reseed(self, entropy: bytes) -> None:
        super().reseed(entropy)
        self._seed_devices(int.from_bytes(entropy[:7]))

    def is_seeded(self) -> bool:
        # A seed of any size waits here for CUDA to start, also in a build without CUDA.
        waiting = getattr(sys.modules["torch"].cuda, "_lazy_seed_tracker", None)
        call = getattr(waiting, "manual_seed_all_cb", None)
        seeds = [cell.cell_contents for cell in call[0].__closure__ or ()] if call else []
        seed = self.source.initial_seed()
        return bool(seed < self._LARGEST_CHOSEN_SEED or seed in seeds)

    def is_fresh(self) -> bool:
        return self.is_seeded() and not any(self.state()[self._POSITION])

    def unseed(self) -> None:
        self.source.seed()
        if sys.modules["torch"].version.cuda:
            sys.modules["torch"].cuda.seed_all()

    def may_have_drawn_elsewhere(self) -> bool:
        torch = sys.modules["torch"]
        return bool(torch.cuda.is_initialized() or torch.backends.mps.is_built())

    def _seed_devices(self, seed: int) -> None:
        torch = sys.modules["torch"]
        if torch.version.cuda or torch.version.hip:
            torch.cuda.manual_seed_all(seed)
        if torch.backends.mps.is_built():
            torch.mps.manual_seed(seed)


_GLOBALS: dict[str, tuple[str, str, type[GlobalGenerator]]] = {
    "random": ("random", "_inst", _GlobalPython),
    "numpy.random": ("numpy.random.mtrand", "_rand", _GlobalNumpy),
    "torch": ("torch", "default_generator", _GlobalTorch),
}
GLOBAL_NAMES = tuple(_GLOBALS)
# The names by which a function makes a generator of its own.
CONSTRUCTORS = frozenset(
    {"Random", "default_rng", "RandomState", "Generator", "SeedSequence", "seed_instance"}
)
# By package and class. Libraries move classes between their private modules.
_CLASSES: dict[tuple[str, str], type[Generator] | None] = {
    ("random", "SystemRandom"): None,  # it has no state
    ("random", "Random"): _Python,
    ("numpy", "BitGenerator"): _NumpyBits,
    ("numpy", "SeedSequence"): _NumpySequence,
    ("numpy", "RandomState"): _NumpyLegacy,
    ("torch", "Generator"): _Torch,
}


def global_generators() -> dict[str, GlobalGenerator]:
    """Those of the libraries that are loaded, by the name of their module."""
    return {
        name: kind(source)
        for name, (module, attribute, kind) in _GLOBALS.items()
        if (source := getattr(sys.modules.get(module), attribute, None)) is not None
    }


_kinds: dict[int, tuple[type, type[Generator] | None]] = {}


def _kind_of(kind: type) -> type[Generator] | None:
    # By identity, as a metaclass may define its own equality.
    if id(kind) not in _kinds:
        names = ((module_of(base).partition(".")[0], base.__name__) for base in kind.__mro__)
        _kinds[id(kind)] = kind, next((_CLASSES[name] for name in names if name in _CLASSES), None)
    return _kinds[id(kind)][1]


def generator_object(value: object) -> Generator | None:
    """The generator that this very object is, unless it is a global one."""
    kind = _kind_of(type(value))
    return kind(value) if kind and not global_generator(value) else None


def _generators_among(objects: Iterable[object]) -> list[Generator]:
    found = {id(each.source): each for each in map(generator_object, objects) if each}
    for each in [*found.values(), *global_generators().values()]:
        if isinstance(each, _NumpyLegacy):
            bits = each.source._bit_generator
            found.pop(id(bits), None)
            found.pop(id(bits._seed_seq), None)
    return list(found.values())


def _reachable(roots: Iterable[object], modules: frozenset[str] = frozenset()) -> Iterator[object]:
    """What the roots hold. Of code, only the closures, defaults and classes of `modules` count."""
    queue = list(roots)
    seen = set(map(id, queue))
    for each in queue:
        yield each
        kind = type(each)
        if kind is FunctionType or issubclass(kind, type):
            if module_of(each) not in modules:
                continue
            names = ("__closure__", "__defaults__", "__kwdefaults__")
            is_function = kind is FunctionType
            inner = [getattr(each, n) for n in names] if is_function else [*vars(each).values()]
        else:
            inner = [] if issubclass(kind, ModuleType) else gc.get_referents(each)
        fresh = {id(c): c for c in inner if type(c) not in _SCALARS and id(c) not in seen}
        seen.update(fresh)
        queue += fresh.values()


def generators_in(values: Iterable[object]) -> list[Generator]:
    return _generators_among(_reachable(values))


def project_modules() -> dict[str, ModuleType]:
    return {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and (name == "__main__" or vars(module).get("__file__"))
        and origin(name) == "project"
    }


def generators_of(modules: dict[str, ModuleType], *code: object) -> list[Generator]:
    """Those that the globals of these modules hold, or the closures of these functions."""
    values = [*code, *(value for module in modules.values() for value in vars(module).values())]
    return _generators_among(islice(_reachable(values, frozenset(modules)), _MOST_SEARCHED))


@cache
def process_generators() -> list[Generator]:
    """Every generator object in this process, whoever holds it. Call it before `gc.freeze`."""
    objects = gc.get_objects()
    types = dict(zip(map(id, map(type, objects)), map(type, objects), strict=True))
    wanted = {key for key, kind in types.items() if _kind_of(kind)}
    # The names of temporary files are no part of a result, and each process has its own already.
    names = getattr(getattr(sys.modules.get("tempfile"), "_name_sequence", None), "_rng", None)
    found = [each for each in objects if id(type(each)) in wanted and each is not names]
    if "torch" in sys.modules:  # the garbage collector doesn't know of its generators
        found += (each.source for each in generators_of(project_modules()))
    return _generators_among(found)
