from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from stepwell.store.encoding.packer import can_split

RESULT = object()
ARRAY, TABLE, PATH = np.zeros(2), pd.DataFrame({"a": [1]}), Path("a")


def splits(value, wiring=False):
    return can_split(value, 0, lambda part: part is RESULT, wiring=wiring)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((ARRAY, ARRAY), False),
        ({"a": [ARRAY], "b": SimpleNamespace(weights=ARRAY)}, False),
        ((ARRAY, ARRAY.copy()), True),
        ((TABLE, TABLE["a"]), True),
        ([PATH, PATH, len, len, RESULT, RESULT], True),
    ],
)
def test_parts_that_share_a_changeable_object_stay_together(value, expected):
    assert splits(value) == expected


def test_a_large_container_is_split_only_if_it_holds_results_of_steps():
    sweep = [{"alpha": (n,), "score": RESULT} for n in range(100)]
    assert splits(sweep, wiring=True)
    assert not splits(sweep)
    assert not splits([(n,) for n in range(100)], wiring=True)
