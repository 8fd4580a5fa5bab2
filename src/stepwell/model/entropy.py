"""The state that the system gave `random`, to tell later whether it was seeded."""

import random

_unseeded = random.getstate()


def unseed_random() -> None:
    """Give `random` a new state from the system."""
    global _unseeded
    random.seed()
    _unseeded = random.getstate()


def random_was_seeded() -> bool:
    pool = random.getstate()[1][:-1]
    if pool == _unseeded[1][:-1]:
        return False
    # The first draw refills the generator's pool, so that pool is an unseeded one as well.
    drawn = random.Random(0)
    drawn.setstate(_unseeded)
    drawn.random()
    return bool(pool != drawn.getstate()[1][:-1])
