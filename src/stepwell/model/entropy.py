"""This module tells whether the generators of `random` follow from a seed, which they forget."""

import os
import random
from functools import cache, lru_cache, wraps
from typing import Any
from weakref import WeakValueDictionary

_WORDS = 624  # The pool of a Mersenne Twister has so many.
_MASK = 0xFFFFFFFF
_FIRST_WORD = 0x80000000  # This starts a pool that nothing has drawn from.
_LONGEST_SEED = 100  # This is in words. The system gives as many as the pool has.
_MOST_REFILLS_BACK, _MOST_REFILLS_AHEAD = 30, 500

# A seed may have been set before Stepwell was imported.
_unseeded = _at_import = random.getstate()
# The system gave these generator objects their state, and somebody chose that of those.
_from_system: WeakValueDictionary[int, random.Random] = WeakValueDictionary()
_chosen: WeakValueDictionary[int, random.Random] = WeakValueDictionary()


def _noting(method: Any) -> Any:
    @wraps(method)
    def noted(self: random.Random, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        given = args[0] if args else kwargs.get("a", kwargs.get("state"))
        _chosen.pop(id(self), None)
        (_from_system if given is None else _chosen)[id(self)] = self

    return noted


random.Random.seed = _noting(random.Random.seed)  # type: ignore[method-assign]
random.Random.setstate = _noting(random.Random.setstate)  # type: ignore[method-assign]


def is_seeded(generator: random.Random) -> bool:
    """Tell whether the state of a generator object follows from a seed."""
    if id(generator) in _chosen or id(generator) in _from_system:
        return id(generator) in _chosen
    return _has_short_seed(random.Random.getstate(generator)[1][:_WORDS])


def unseeded_generators() -> list[random.Random]:
    """List the generator objects that the system has given their state."""
    return list(_from_system.values())


def unseed_random() -> None:
    """Give `random` a new state from the system."""
    random.seed()
    _note_unseeded()


def _note_unseeded() -> None:
    global _unseeded
    _unseeded = random.getstate()


# Python has just given `random` a new state by then, as it does for a detached run.
os.register_at_fork(after_in_child=_note_unseeded)


def random_was_seeded() -> bool:
    """Tell whether the generator behind the functions of `random` follows from a seed."""
    start = random.getstate()[1][:2]
    if start != _unseeded[1][:2] and (start[0] == _FIRST_WORD or start not in _refills(_unseeded)):
        return True
    return _unseeded is _at_import and _was_seeded_early()


def random_is_fresh() -> bool:
    """Tell whether `random` has been seeded, and nothing has drawn from it since."""
    first, *_, position = random.getstate()[1]
    return bool(first == _FIRST_WORD and position == _WORDS)


@cache
def _was_seeded_early() -> bool:
    return _has_short_seed(_at_import[1][:_WORDS])


@lru_cache(maxsize=1)
def _refills(state: tuple[Any, ...]) -> set[tuple[int, ...]]:
    """Return how each pool starts that drawing from this state leads to."""
    generator, found = random.Random(0), set()
    generator.setstate(state)
    for _ in range(_MOST_REFILLS_AHEAD):
        generator.getrandbits(32 * _WORDS)
        found.add(generator.getstate()[1][:2])
    return found


@lru_cache(maxsize=8)
def _has_short_seed(words: tuple[int, ...]) -> bool:
    """Work back from the state of a generator that was made before Stepwell was imported."""
    pool = list(words)
    for _ in range(1 if pool[0] == _FIRST_WORD else _MOST_REFILLS_BACK):
        if _repeats_a_seed(pool):
            return True
        _undo_refill(pool)
    return False


def _undo_refill(pool: list[int]) -> None:
    """Each new word was made of the top bit of the old one and the other bits of the next."""
    for i in reversed(range(_WORDS)):
        pool[i] = _untwisted(pool, i) & _FIRST_WORD
        pool[i] |= _untwisted(pool, i - 1) & ~_FIRST_WORD


def _untwisted(pool: list[int], i: int) -> int:
    word = pool[i] ^ pool[(i + 397) % _WORDS]
    return ((word ^ 0x9908B0DF) << 1 | 1 if word & _FIRST_WORD else word << 1) & _MASK


def _repeats_a_seed(pool: list[int]) -> bool:
    """Seeding mixes the seed's words into a fixed pool over and over, and then mixes once more."""

    def spread(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & _MASK

    places = range(3, 2 * _LONGEST_SEED)
    once = {i: (pool[i] + i & _MASK) ^ spread(pool[i - 1], 1566083941) for i in places}
    fixed = [19650218]
    for i in range(1, places.stop):
        fixed.append(spread(fixed[-1], 1812433253) + i & _MASK)
    seed = [once[i] - (fixed[i] ^ spread(once[i - 1], 1664525)) & _MASK for i in places[1:]]
    return any(seed[n : n + 4] == seed[:4] for n in range(1, _LONGEST_SEED))
