"""The state of `random` before the project is imported, to tell later whether it was seeded."""

import random

_AT_IMPORT = random.getstate()


def random_was_seeded() -> bool:
    # The first draw refills the generator's pool, so that pool is an unseeded one as well.
    drawn = random.Random()
    drawn.setstate(_AT_IMPORT)
    drawn.random()
    return random.getstate()[1][:-1] not in (_AT_IMPORT[1][:-1], drawn.getstate()[1][:-1])
