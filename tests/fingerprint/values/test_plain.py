import collections
import enum
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwell.fingerprint.values.plain import from_json, plain_json

TEXT = st.text('a1 "\\\r\n\0é字\ufeff😀', max_size=5)
SCALARS = st.none() | st.booleans() | st.integers() | TEXT
SCALARS |= st.floats(allow_nan=False, allow_infinity=False)
PLAIN = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=20
)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(PLAIN)
def test_plain_values_come_back_exactly(value):
    data = plain_json(value)
    assert repr(from_json(data)) == repr(json.loads(data)) == repr(value)


@pytest.mark.parametrize(
    "value", [1e16, 1e22, -0.0, 5e-324, 2**64, -(2**63) - 1, 10**400, [1.7e308] * 20, "\0\u2028"]
)
def test_extremes_come_back_exactly(value):
    assert repr(from_json(plain_json(value))) == repr(value)


def test_it_is_compact_and_keeps_order():
    assert plain_json({"b": [1, 1.0, True], "a": None}) == b'{"b":[1,1.0,true],"a":null}'


def test_what_json_would_change_is_not_plain():
    row, loop, deep = [], [], []
    loop.append(loop)
    for _ in range(5000):
        deep = [deep]
    number = enum.IntEnum("Number", "ONE").ONE
    values = [(1,), {1}, b"a", {1: 2}, {"a": (1,)}, number, [number] * 20, "\udcff", {"\udcff": 1}]
    values += [float("nan"), [0.5] * 20 + [float("inf")], collections.OrderedDict(), 10**5000]
    values += [[row, row], loop, deep]
    assert [plain_json(value) for value in values] == [None] * len(values)
