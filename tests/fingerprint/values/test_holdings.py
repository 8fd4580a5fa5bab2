import random
from collections import Counter, deque
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest

from stepwell.fingerprint.values.holdings import SAMPLE, Holdings
from stepwell.store.encoding.packer import Packer, unpack


def table():
    columns = {"x": [1.0, None], "text": ["a", "b"], "any": [(), 1], "day": pd.to_datetime([0, 1])}
    return pd.DataFrame(columns).assign(kind=pd.Categorical(["u", "v"]), n=pd.array([1, None]))


CHANGES = [
    (lambda: [[1], [2]], "v[1][0] = 3"),
    (lambda: {"a": 1}, "v['b'] = v.pop('a')"),
    (lambda: ({1}, deque()), "v[1].append(1)"),
    (Counter, "v['a'] += 1"),
    (lambda: bytearray(2), "v[0] = 1"),
    (lambda: iter([1, 2]), "next(v)"),
    (lambda: SimpleNamespace(inner=SimpleNamespace(n=1)), "v.inner.n = 1.0"),
    (lambda: np.zeros((300, 300)).T, "v += 1"),
    (lambda: np.array(["a", None]), "v[1] = 'b'"),
    (lambda: pl.DataFrame({"a": [1]}), "v[0, 'a'] = 2"),
    *((table, f"v.loc[0, '{name}'] = v.loc[1, '{name}']") for name in table()),
    (table, "v['y'] = 1"),
    (table, "del v['x']"),
    (table, "v.columns = list('abcdef')"),
    (table, "v.index = [5, 6]"),
]


class Unbound:
    """It is like the proxy for a web request, outside any request."""

    def __getattribute__(self, name):
        raise RuntimeError(name)


NO_CHANGES = [
    (lambda: [Unbound()], "len(v)"),
    (lambda: {"a": "some text"}, "v['a'] = ' '.join(['some', 'text'])"),
    (lambda: [random.Random(), np.random.default_rng()], "v[0].random(), v[1].random()"),
    (table, "v.describe(), v.text.str.len(), v.groupby('kind').size(), v.loc[1], v.values, v.T"),
]


@pytest.mark.parametrize("limit", [None, SAMPLE])
def test_changes_are_seen_and_reads_are_none(limit):
    for case in (*CHANGES, *NO_CHANGES):
        held = Holdings(value := case[0](), limit, watched=True)
        exec(case[1], {"v": value})
        assert bool(held.changed()[0]) == (case in CHANGES), case[1]


def test_one_element_of_a_large_value_is_seen_without_a_limit():
    value = [np.zeros(100_000), [{"n": n} for n in range(1000)]]
    held = Holdings(value, watched=True)
    value[0][1], value[1][1]["n"] = 1, -1
    assert len(held.changed()[0]) == 2


def test_a_filled_cache_is_told_from_other_changes():
    class Data:
        size = cached_property(lambda self: 1)

        def __init__(self):
            self._seen, self._model, self.rows = {}, None, []

    held = Holdings(data := Data(), watched=True)
    assert data.size and not held.changed()[0]
    data._seen["a"] = data._model = 1
    assert held.changed() == (["Data", "dict (empty)"], True)
    data.rows.append(1)
    assert not held.changed()[1]


def test_views_come_back_as_views_and_count_as_such(tmp_path):
    packer, matrix = Packer("/project", tmp_path, lambda _: None), np.arange(12.0).reshape(3, 4)
    linked = packer.pack([matrix[1:], matrix[::-1, 2]])
    rows, column = unpack(linked, tmp_path.joinpath, repr)
    rows[0, 2] = -1
    assert column.tolist() == [10, -1, 2]
    assert linked.digest != packer.pack([matrix[1:], matrix[::-1, 2].copy()]).digest
    apart = packer.pack([matrix[:, :-1], matrix[:, -1]])
    assert [part.codec for part in apart.parts] == ["npy", "npy"]
    packer.close()
