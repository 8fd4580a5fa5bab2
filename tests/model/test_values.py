"""The kinds of value have names of their own, and are stored as the release stored them."""

import pytest

from stepwell.model import serial
from stepwell.model.records import StoredFile
from stepwell.model.values import FILE, Value


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (
            Value.reference("train", [("item", 0)]),
            b'{"codec":"reference","location":"train","path":[["item",0]]}',
        ),
        (Value.reference("train"), b'{"codec":"reference","location":"train"}'),
        (Value.source("a", False), b'{"codec":"source-file","location":"a"}'),
        (
            Value.source("a", True, place="b", digest="c"),
            b'{"codec":"source-dir","digest":"c","location":"a","place":"b"}',
        ),
        (Value.argument("x[1]", "b"), b'{"codec":"argument","location":"x[1]","place":"b"}'),
        (
            Value.held(3, "d", "lock", "why"),
            b'{"codec":"held","digest":"d","summary":"lock","size":3,"unhashable":"why"}',
        ),
        (
            StoredFile("a", "d", 5, private=True).as_value(),
            b'{"codec":"file","object":"d","size":5,"private":true}',
        ),
    ],
)
def test_each_kind_keeps_its_stored_form(value, stored):
    assert serial.dumps(value) == stored
    assert serial.loads(stored, Value) == value


def test_a_meaning_can_be_read_only_from_its_own_kind():
    values = {
        "node": Value.reference("train"),
        "slot": Value.argument("x"),
        "held_index": Value.held(3, "d", "lock", "why"),
    }
    assert [getattr(value, name) for name, value in values.items()] == ["train", "x", 3]
    for name in values:
        with pytest.raises(AssertionError):
            getattr(Value(FILE, location="a.csv", size=3), name)


@pytest.mark.parametrize(
    ("location", "local_path", "url"),
    [("/data/a", "/data/a", ""), ("s3://b/a", "", "s3://b/a"), ("", "", "")],
)
def test_a_location_is_a_path_or_a_url(location, local_path, url):
    file = Value(FILE, location=location)
    assert (file.local_path, file.url) == (local_path, url)
