"""Arrays and tables count by content, not by how they were built."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from support.value_samples import adder, arrow_objects, having, pandas_objects, polars_objects

from stepwell.fingerprint.values.digest import digest_value
from stepwell.libraries import exact_traits
from stepwell.model.errors import UnhashableError


def digest(value, **options):
    return digest_value(value, root="/a/proj", **options).digest


@pytest.mark.parametrize("shape", [(3, 4), (2, 70_000), (70_000, 2), (2, 3, 30_000)])
def test_strides_do_not_count_and_every_element_does(shape):
    array = np.random.default_rng(0).random(shape)
    spaced = np.repeat(array, 2, axis=-1)[..., ::2]
    assert digest(array) == digest(np.asfortranarray(array)) == digest(spaced)
    for position in (0, array.size // 2, -1):
        spaced.flat[position] += 1
        assert digest(spaced) != digest(array)
        array.flat[position] += 1


def test_a_mapped_file_counts_by_content(tmp_path):
    def mapped(name, values):
        np.save(tmp_path / name, values)
        return digest(np.load(tmp_path / name, mmap_mode="r"))

    assert mapped("a.npy", [1]) == mapped("b.npy", [1]) != mapped("a.npy", [2])


def test_padding_does_not_count():
    kind = np.dtype([("a", "u1"), ("b", "g")], align=True)
    clean, dirty = (np.full(2 * kind.itemsize, fill, "u1").view(kind) for fill in (0, 255))
    if np.finfo("g").nmant == 63:
        dirty.view("u1").reshape(2, -1)[:, dirty.dtype.fields["b"][1] :][:, :10] = 0
    else:
        dirty["b"] = 0
    dirty["a"] = 0
    assert clean.tobytes() != dirty.tobytes()
    assert digest(clean) == digest(dirty)


@pytest.mark.parametrize("make", [np.array, pd.Series, pl.Series, pa.array])
def test_the_sign_of_nan_does_not_count(make):
    assert digest(make(np.array([1, np.nan]))) == digest(make(np.array([1, -np.nan])))


@pytest.mark.parametrize("make", [list, np.array, pd.Series, pl.Series, pa.array])
def test_every_cell_of_a_long_text_column_counts(make):
    def changed(position):
        return digest(make(["b" if row == position else "a" for row in range(17_000)]))

    assert len(set(map(changed, (None, 0, 16_383, 16_384, 16_999)))) == 5


def test_blocks_and_caches_do_not_count():
    whole = pd.DataFrame(np.arange(6.0).reshape(3, 2), columns=["a", "b"])
    pieced = pd.DataFrame({"a": [0.0, 2, 4, 6]})
    pieced["b"] = pieced["a"] + 1
    assert digest(whole) == digest(pieced[pieced["a"] < 6])
    for value in pandas_objects():
        before = digest(value)
        repr(value)
        if isinstance(value, pd.DataFrame | pd.Series):
            assert value.index.is_unique
            assert value.plot
        assert digest(value) == before


def test_an_attribute_set_on_a_frame_counts():
    one, other = (having(pd.DataFrame({"a": [1]}), source=name) for name in "ab")
    assert digest(one) != digest(other)
    assert digest(one, stored=True) != digest(other, stored=True)


def test_what_lies_behind_a_null_does_not_count():
    mask = np.array([False, True])
    for make in (
        lambda data: pd.arrays.IntegerArray(data, mask),
        lambda data: pa.array(data, mask=mask),
        lambda data: pa.StructArray.from_arrays([pa.array(data)], ["x"], mask=pa.array(mask)),
        lambda data: pa.ListArray.from_arrays([0, 1, 2], pa.array(data), mask=pa.array(mask)),
        lambda data: pl.from_arrow(pa.array(data, mask=mask)),
    ):
        assert digest(make(np.array([1, 2]))) == digest(make(np.array([1, 3])))


def test_arrow_chunks_and_offsets_do_not_count():
    for table in (value for value in arrow_objects() if isinstance(value, pa.Table)):
        longer = pa.concat_tables([table, table]).combine_chunks()[len(table) :]
        chunked = pa.concat_tables([longer[:1], table[:0], longer[1:]])
        assert digest(chunked) == digest(table), table.schema


def test_polars_chunks_and_flags_do_not_count():
    for frame in (value for value in polars_objects() if isinstance(value, pl.DataFrame)):
        longer = pl.concat([frame, frame], rechunk=True)[len(frame) :]
        chunked = pl.concat([longer[:1], longer[1:]], rechunk=False)
        assert digest(chunked) == digest(frame), frame.schema
    assert digest(pl.Series([2, 1]).sort()) == digest(pl.Series([1, 2]))


def test_a_plan_is_not_its_data(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    frame = pl.LazyFrame({"a": [1]})
    for number, source in enumerate(["a.csv", "*.csv", ""]):
        both = pl.concat([pl.scan_csv(tmp_path / source), pl.scan_csv(__file__).head(0)])
        joined = frame.join(both, on="a")
        assert (before := digest(joined)) == digest(joined)
        (tmp_path / "a.csv").write_text("a\n1\n" + "2\n" * (number + 1))
        assert digest(joined) != before
    with pytest.raises(UnhashableError, match=r"\.collect\(\)"):
        digest(pl.scan_csv("http://127.0.0.1:9/a.csv"))
    for value in (
        frame.map_batches(adder),
        frame.select(pl.col("a").map_batches(adder)),
        pl.col("a").map_batches(adder),
    ):
        with pytest.raises(UnhashableError, match="Python function"):
            digest(value)


def test_only_the_outer_parquet_writer_tells_what_it_has_written(tmp_path):
    def written(each):
        return exact_traits(type(each)).written(each)

    table = pa.table({"a": [1]})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        before = written(writer)
        writer.write_table(table)
        assert written(writer) != before
        assert not written(writer.writer)
    assert not written(writer)


def test_a_sparse_matrixs_flags_do_not_count():
    matrix = sp.csr_array(np.eye(3))
    before = digest(matrix)
    assert matrix.has_canonical_format
    assert digest(matrix) == before
