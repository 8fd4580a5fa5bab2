"""Large tables are stored and loaded in pieces, and come back as small ones do."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepwell.libraries.adapters import pandas as adapter
from stepwell.store.encoding.codecs import decode, encode

ROWS = 50
COLUMNS = {
    "float": lambda n: np.where(n % 7, n / 3, np.nan),
    "single": lambda n: (n / 3).astype("float32"),
    "int": lambda n: n - 9,
    "small": lambda n: n.astype("uint8"),
    "bool": lambda n: n % 3 == 0,
    "time": lambda n: pd.to_datetime(np.where(n % 5, n, np.nan), unit="D"),
    "zoned": lambda n: pd.to_datetime(n, unit="h", utc=True).tz_convert("Europe/Paris"),
    "span": lambda n: pd.to_timedelta(n, unit="s"),
    "text": lambda n: [f"row {each}" for each in n],
    "late": lambda n: pd.Series([None if each < 30 else b"x" for each in n], dtype=object),
    "kind": lambda n: pd.Categorical.from_codes(n // 20, ["c", "b", "a", "unused"], ordered=True),
    "masked": lambda n: pd.array([None if each % 4 else each for each in n], dtype="Int64"),
}
INDEXES = [
    pd.RangeIndex(ROWS),
    pd.RangeIndex(5, 5 + 2 * ROWS, 2, name="id"),
    pd.Index([f"k{n % 9}" for n in range(ROWS)]),
    pd.Index(np.arange(ROWS)[::-1] / 2, name="at"),
]


def there_and_back(value):
    sink = io.BytesIO()
    codec = encode(value, sink, external=lambda _: None)
    groups = pq.ParquetFile(io.BytesIO(sink.getvalue())).num_row_groups
    return decode(codec, io.BytesIO(sink.getvalue()), external=None), groups


@pytest.mark.parametrize("seed", range(24))
def test_a_frame_in_pieces_comes_back_the_same_and_can_be_edited(seed, monkeypatch):
    monkeypatch.setattr(adapter, "PIECE_BYTES", 40)
    dice = np.random.default_rng(seed)
    names = map(str, dice.permutation(list(COLUMNS))[: dice.integers(1, len(COLUMNS) + 1)])
    frame = pd.DataFrame({name: COLUMNS[name](np.arange(ROWS)) for name in names})
    frame.index, frame.attrs = INDEXES[seed % len(INDEXES)], {"unit": "m"}
    frame.columns.name = "field" if seed % 2 else None
    back, groups = there_and_back(frame)
    assert groups > 1
    pd.testing.assert_frame_equal(back, frame, check_exact=True)
    assert back.attrs == frame.attrs
    back.iloc[0] = back.iloc[1]
    pd.testing.assert_series_equal(back.iloc[0], frame.iloc[1], check_names=False)


def test_an_arrow_table_of_several_groups_comes_back_the_same():
    table = pa.table({"n": np.arange(1_100_000)}).replace_schema_metadata({"unit": "m"})
    back, groups = there_and_back(table)
    assert groups == 2
    assert back.equals(table, check_metadata=True)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_large_frame_is_in_memory_about_once(project, layout):
    project.pipeline(f"""
        import resource
        import numpy as np, pandas as pd, pyarrow.parquet

        @sw.step
        def make():
            numbers = np.random.default_rng(0).random((1_875_000, 20))
            numbers = numbers if {layout == "rows"} else numbers.reshape(20, -1).T
            return pd.DataFrame(numbers, columns=[f"c{{n}}" for n in range(20)], copy=False)

        @sw.step
        def peak(frame=None):
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

        @sw.pipeline
        def main():
            return peak(), peak(make())
    """)
    without, holding = project.run()["result"]
    assert 250 < holding - without < 450


def test_many_categories_are_not_stored_again_with_each_piece(monkeypatch):
    frame = pd.DataFrame({"id": pd.Categorical([f"user {n}" for n in range(2_000)])})
    sizes = []
    for piece_bytes in (1 << 30, 1 << 10):
        monkeypatch.setattr(adapter, "PIECE_BYTES", piece_bytes)
        adapter._PandasFormat().dump(frame, sink := io.BytesIO())
        sizes.append(sink.tell())
    assert sizes[0] == sizes[1]
