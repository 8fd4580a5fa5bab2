"""Telling whether a generator of `random` follows from a seed."""

import copy
import random

import pytest

from stepwell.model.entropy import is_seeded, random_was_seeded, unseed_random


def unnoticed(seed, draws):
    """Return a generator like one that was made before Stepwell was imported."""
    generator = random.Random.__new__(random.Random)
    random.Random.seed.__wrapped__(generator, seed)
    for _ in range(draws):
        generator.random()
    return generator


@pytest.mark.parametrize("draws", [0, 1, 3000])
@pytest.mark.parametrize("seed", [None, 0, 42, 2**70, 0.5, "experiment"])
def test_the_state_tells_of_a_seed(seed, draws):
    assert is_seeded(unnoticed(seed, draws)) == (seed is not None)


def test_a_seed_is_remembered_after_any_number_of_draws():
    generator = random.Random()
    assert not is_seeded(generator)
    generator.seed(a=1)
    generator.randbytes(1 << 20)
    assert is_seeded(generator) and is_seeded(copy.copy(generator))
    generator.seed()
    assert not is_seeded(generator)


def test_many_draws_are_no_seed():
    unseed_random()
    random.shuffle(list(range(20_000)))
    assert not random_was_seeded()
    random.seed(1)
    assert random_was_seeded()
    random.shuffle(list(range(20_000)))
    assert random_was_seeded()
    unseed_random()
