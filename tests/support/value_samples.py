"""Values that all differ in some way that a step could tell. Each call makes them anew."""

import argparse
import array
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import io
import operator
import random
import re
import types
import typing
import uuid
import zoneinfo
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import scipy.sparse as sp
from scipy.spatial import KDTree

Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass
class Box:
    content: object

    def get(self):
        return self.content


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    content: object


class Settings(pydantic.BaseModel):
    rate: float = 0.5
    tags: frozenset[str] = frozenset()
    _note: str = ""


class Row(list):
    pass


class Members(set):
    pass


class Rejected(Exception):
    def __init__(self, row, reason):
        super().__init__(f"row {row}")
        self.reason = reason


class Word(str):
    pass


class Measured(np.ndarray):
    pass


class Survey(pd.DataFrame):
    _metadata = ["unit"]  # noqa: RUF012

    @property
    def _constructor(self):
        return Survey


@functools.cache
def cached(x):
    return x


def having(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def adder(amount):
    return lambda x: x + amount


def local_instance(factor):
    @dataclasses.dataclass
    class Local:
        size: int = 1

        @property
        def scaled(self):
            return self.size * factor

    return Local()


def local_model(default):
    class Local(pydantic.BaseModel):
        size: int = default

        @pydantic.field_validator("size")
        @classmethod
        def unsigned(cls, size):
            return abs(size)

    return Local(size=0)


def cycle(content):
    loop = [content]
    loop.append(loop)
    return loop


def standard():
    row, noon = [0], dt.datetime(2024, 1, 1, 12)
    words = ["alpha", "beta", "gamma", "delta"]
    return [
        *(None, 0, 1, True, False, 1.0, 0.0, -0.0, 1j, 10**40, float("nan"), float("inf")),
        *("", "1", "é", "e\u0301", "\udcff", b"", b"1", bytearray(b"1"), Word("1"), ...),
        *([], (), {}, set(), frozenset(), [1], (1,), {1}, frozenset({1}), [True], [[1]], {True}),
        *(["ab", "c"], ["a", "bc"], [[1], 2], [[1, 2]], [1.0] * 20, [1] * 20, [1] * 19 + [True]),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}, {1: 1}, {"1": 1}),
        *([row, row], [row, [0]], cycle(1), cycle(2)),
        *(set(words), Members(words), {(word, None) for word in words}, {*words, 1, None}),
        {frozenset({Frozen(word), Frozen(1)}) for word in words},
        {Frozen(word) for word in words},
        *(Row([1]), having(Row([1]), unit="m"), having(Row([1]), unit="s")),
        *(collections.defaultdict(list), collections.defaultdict(int)),
        *(collections.defaultdict(lambda: 1), collections.defaultdict(lambda: 2)),
        *(collections.OrderedDict(a=1), collections.Counter(a=1), collections.ChainMap({"a": 1})),
        *(collections.deque([1]), collections.deque([1], maxlen=3), range(3), range(4), slice(3)),
        *(types.MappingProxyType({"a": 1}), types.SimpleNamespace(a=1), argparse.Namespace(a=1)),
        *(array.array("i", [1]), array.array("f", [1]), io.BytesIO(b"a"), io.StringIO("a")),
        *(Rejected(1, "a"), Rejected(1, "b"), random.random, random.choice, typing.TypeVar("T")),
        *(Point(1, 2), (1, 2), Colour.RED, Colour.BLUE, Level.LOW, Level.LOW | Level.HIGH),
        *(Box(1), Box(1.0), Box(Box(1)), Frozen(1), Frozen(2), Box, Frozen, type(None)),
        *(Settings(), Settings(rate=0.5), Settings(tags=words), having(Settings(), _note="x")),
        *(noon, noon.date(), noon.time(), noon.replace(fold=1), noon.replace(tzinfo=dt.UTC)),
        *(noon.replace(tzinfo=zoneinfo.ZoneInfo(zone)) for zone in ("Europe/Paris", "Europe/Rome")),
        *(dt.timedelta(1), decimal.Decimal("1.0"), decimal.Decimal("1.00"), fractions.Fraction(1)),
        *(re.compile("a"), re.compile("a", re.I), uuid.UUID(int=1), Path("a"), PurePosixPath("a")),
        *(
            random.Random(1),
            random.Random(2),
            ValueError("a"),
            KeyError("a"),
            operator.itemgetter(1),
        ),
        *(functools.partial(adder, 1), functools.partial(adder, 2), functools.partial(adder, a=1)),
        *(Box(1).get, Box(2).get, Box.get, "a".upper, "b".upper, str.upper, len, dict.fromkeys),
        *(adder, cached, adder(1), adder(2), lambda x: x + 1, lambda x: x - 1, lambda x=1: x - 1),
        *(having(adder(1), __name__=name) for name in ("p50", "p90")),
        *(local_model(1), local_model(2)),
        *(local_instance(1), local_instance(2), list[int], int | None, typing.Literal["a"], re),
    ]


def arrays():
    padded = np.dtype([("a", "u1"), ("b", "f8")], align=True)
    values = [
        *(np.zeros(4, kind) for kind in ("i8", "u8", "f8", ">f8", "f2", "c8", "?", "g", "V3")),
        *(np.zeros(4, kind) for kind in ("M8[s]", "M8[ns]", "m8[s]", "U2", "U3", "S2", "O")),
        *(np.zeros(shape) for shape in ((), (0,), (0, 3), (1,), (2, 2), (1, 4))),
        *(-np.zeros(4), np.full(4, np.nan), np.arange(6).reshape(2, 3).T, np.arange(12)[::2]),
        *(np.array([text]) for text in ("a", "b", b"a", b"b")),
        *(np.array([cell, "a"], object) for cell in (None, np.nan, pd.NA, pd.NaT, 1, 1.0, Box(1))),
        *(np.zeros(2, padded), np.ones(2, padded), np.zeros(2, [("a", "u1"), ("c", "f8")])),
        *(np.zeros(2, [("é", "u1", (2,)), ("字", "O")]), np.zeros(2, padded).view(np.recarray)),
        *(np.zeros(2, np.dtype("f8", metadata={"unit": "m"})), np.zeros(2, padded)[0]),
        *(np.ma.array([1, 2], mask=mask) for mask in ([0, 0], [0, 1], [1, 0])),
        *(np.ma.array([1, 2], fill_value=7), np.ma.array(["a", None], mask=[0, 1]), np.ma.masked),
        *(having(np.zeros(2).view(Measured), unit=unit) for unit in "ms"),
        *(np.float64(1), np.float32(1), np.int64(1), np.bool_(1), np.str_("a"), np.bytes_(b"a")),
        *(np.float64(0), np.float64(-0.0), np.datetime64("2024"), np.dtype("f4"), padded),
        *(np.float32, np.log, np.exp, np.mean, np.random.RandomState(1)),
        *(np.random.rand, np.random.randn, KDTree(np.eye(20)), KDTree(2 * np.eye(20))),
        *(np.random.default_rng(1), np.random.default_rng(2)),
        *(kind(np.eye(2)) for kind in (sp.csr_matrix, sp.csr_array, sp.csc_array, sp.coo_array)),
        *(sp.csr_array(2 * np.eye(2)), sp.lil_array(np.eye(2)), sp.dok_array(np.eye(2))),
    ]
    if text := getattr(np.dtypes, "StringDType", None):
        values += [np.array([cell], text(na_object=None)) for cell in ("a", "a" * 40, None)]
        values.append(np.array(["a"], text()))
    return values


def pandas_objects():
    days = pd.date_range("2024-01-01", periods=3)
    columns = [
        *(pd.Series([1, 2, 3], dtype=kind) for kind in ("i8", "i4", "f8", "O", "Int64", "Float64")),
        *(
            pd.Series([1, 2, 3], dtype=kind)
            for kind in ("category", "int64[pyarrow]", "Sparse[int]")
        ),
        *(pd.Series([1, 0, None], dtype=kind) for kind in ("f8", "Int64", "boolean")),
        *(pd.Series(["a", "b", cell], dtype=object) for cell in (None, np.nan, pd.NA, pd.NaT, 1)),
        *(pd.Series(["a", "b", cell], dtype="string") for cell in (None, "", "c")),
        *(pd.Series(["a", "b", "d"]), pd.Series([[1], [2], []]), pd.Series([{"a": 1}, {}, {}])),
        *(pd.Categorical(list("aba"), list(order)) for order in ("ab", "ba", "abc")),
        *(pd.Categorical(list("aba"), ordered=True), pd.cut([1, 2, 3], 2)),
        *(days, days.as_unit("s"), days.tz_localize("UTC"), days.tz_localize("Europe/London")),
        *(days.to_period("D"), days - days[0], days.date, pd.interval_range(0, 3)),
        pd.arrays.FloatingArray(np.array([1, np.nan, 0]), np.array([False, False, True])),
        [decimal.Decimal("1.0"), decimal.Decimal("1.00"), None],
    ]
    indexes = [
        *(
            [1, 2],
            [2, 1],
            [0.0, 1.0],
            ["x", "y"],
            pd.RangeIndex(2, name="id"),
            pd.RangeIndex(0, 4, 2),
        ),
        *(days[:2], pd.DatetimeIndex(list(days[:2])), pd.CategoricalIndex(["x", "y"])),
        *(pd.MultiIndex.from_tuples([(1, "x"), (1, last)], names=["p", "q"]) for last in "yz"),
    ]
    names = [["a", "b"], ["b", "a"], ["a", "a"], [0, 1], ["0", "1"], pd.Index(["a", "b"], name="n")]
    return [
        *(pd.DataFrame({"a": column}) for column in columns),
        *(pd.DataFrame({"a": [1, 2]}, index=index) for index in indexes),
        *(pd.DataFrame([[1, 2]], columns=labels) for labels in names),
        *(
            pd.DataFrame(),
            pd.DataFrame(index=[1]),
            pd.DataFrame({"a": []}),
            pd.DataFrame({"a": [1]}),
        ),
        *(having(pd.DataFrame({"a": [1]}), attrs={"unit": unit}) for unit in ([1], (1,))),
        pd.DataFrame({"a": [1]}).set_flags(allows_duplicate_labels=False),
        *(having(Survey({"a": [1]}), unit=unit) for unit in "ms"),
        *(pd.Series([1]), pd.Series([1], name="a"), pd.Index([1]), pd.array([1]), days),
        *(days[0], days[0] + pd.Timedelta(1), pd.NA, pd.NaT, pd.offsets.Day(), pd.Period("2024")),
        *(pd.CategoricalDtype(["a"]), pd.Int64Dtype(), pd.Categorical(["a"])),
    ]


def polars_objects():
    many = [str(number) for number in range(50)]
    numbers = (pl.Int64, pl.Int32, pl.Int128, pl.Float64, pl.Date, pl.Time, pl.Duration("ms"))
    numbers += (pl.Datetime("ms"), pl.Datetime("ms", "UTC"), pl.Decimal(10, 2), pl.Boolean)
    texts = (pl.String, pl.Binary, pl.Categorical, pl.Enum(["1", "2"]), pl.Enum(["2", "1"]))
    texts += (pl.Enum(many), pl.Enum([*many[:25], "x", *many[26:]]))
    columns = [
        *(pl.Series([1, None, 2]).cast(kind) for kind in numbers),
        *(pl.Series(["1", None, "2"]).cast(kind) for kind in texts),
        *([None, 1, 2], [1, 0, 2], [1.0, float("nan"), 2.0], ["1", "", "2"], [None, None]),
        *([[1], [2]], [[1, 2], []], [[1, 2], None], [[1, 2], [None]], [[[1]], [[], [2]]]),
        *(pl.Series([[1], [last]], dtype=pl.Array(pl.Int64, 1)) for last in (2, 3, None)),
        *([{"x": 1}, None], [{"x": 1}, {"x": None}], [{"y": 1}, None]),
    ]
    frame = pl.DataFrame({"a": [1], "b": [2]})
    return [
        *(pl.DataFrame({"a": column}) for column in columns),
        *(frame, frame.select("b", "a"), frame.clear(), pl.DataFrame(), frame["a"]),
        *(frame.lazy(), frame.lazy().select("a"), (frame + 1).lazy(), pl.col("a"), pl.col("a") + 1),
    ]


def arrow_objects():
    numbers = (pa.int64(), pa.int32(), pa.float64(), pa.timestamp("s"), pa.timestamp("ns", "UTC"))
    numbers += (pa.date32(), pa.date64(), pa.duration("s"), pa.decimal128(5, 2), pa.time32("s"))
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.binary(1), pa.string_view())
    columns = [
        *(pa.array([0, None, 2], kind) for kind in numbers),
        *(pa.array(["a", None, "b"], kind) for kind in texts),
        *([None, 0, 2], [0, 0, 2], [True, None], [False, None], [None], ["a", "", "b"]),
        *([[1], [2]], [[1, 2], []], [[1, 2], None], [{"x": 1}, None], [{"x": 1}, {"x": None}]),
        *(pa.array([[("k", item)]], pa.map_(pa.string(), pa.int8())) for item in (1, 2)),
        *(pa.array([[("k", tick)]], pa.map_(pa.string(), pa.time64("ns"))) for tick in (1, 2)),
        *(pa.array([[tick], None], pa.list_view(pa.time64("ns"))) for tick in (1, 2)),
        *(pa.DictionaryArray.from_arrays([0, 0], list(words)) for words in ("a", "ab", "b")),
        *(
            pa.UnionArray.from_sparse(pa.array([code], "int8"), [pa.array([1]), pa.array([1])])
            for code in (0, 1)
        ),
    ]
    table = pa.table({"a": [1]})
    return [
        *(pa.table({"a": column}) for column in columns),
        *(table, table.rename_columns(["b"]), table.replace_schema_metadata({"k": "v"}), table[:0]),
        table.cast(pa.schema([pa.field("a", pa.int64(), nullable=False)])),
        *(table.to_batches()[0], table["a"], pa.array([1]), pa.scalar(1), table.schema, pa.int8()),
    ]


FAMILIES = [standard, arrays, pandas_objects, polars_objects, arrow_objects]
