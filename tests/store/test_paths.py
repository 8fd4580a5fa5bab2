from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stepwell.fingerprint.values.digest import digest_value
from stepwell.model.values import FILE, PATHS, Value
from stepwell.store import trees
from stepwell.store.encoding.packer import Packer, unpack
from stepwell.store.encoding.paths import Anchors, relative_place, token_of

DATA = trees.in_project("data")


@dataclass(frozen=True)
class Sample:
    path: Path
    size: int


HOLDERS = {
    "text": lambda top: f"{top}/a",
    "command": lambda top: f"cat '{top}/a' {top} /tmp/old-and-more x/tmp/old",
    "keys": lambda top: {f"{top}/a": [1], "b": [f"{top}/b"]},
    "objects": lambda top: [Sample(Path(top, "a"), 1), {Path(top)}, b"x"] * 40,
    "numpy": lambda top: np.array([[f"{top}/a"], ["b"]]),
    "pandas": lambda top: pd.DataFrame(
        {"text": [f"{top}/a", None], "path": [Path(top), 1], "n": [1.5, 2]},
        index=[f"{top}/i", "j"],
    ).astype({"text": "category"}),
    "parquet": lambda top: pd.DataFrame({"text": [f"{top}/a", "b"]}),
    "polars": lambda top: pl.DataFrame({"one": [f"{top}/a"], "many": [[top, "b"]], "n": [1]}),
    "arrow": lambda top: pa.table({"one": [f"{top}/a", None], "n": [1, 2]}),
}


def stored(value, top, folder):
    packer = Packer("/project", folder, lambda _: None)
    packer.anchors = Anchors()
    packer.anchors.add(top, token_of(DATA), DATA)
    packed = packer.pack(value)
    packer.close()
    return packed


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_a_path_moves_with_its_data_whatever_holds_it(make, tmp_path):
    packed = stored(make("/tmp/old"), "/tmp/old", tmp_path)
    assert packed.codec == PATHS
    assert packed.digest == stored(make("/var/other"), "/var/other", tmp_path).digest
    loaded = unpack(packed, tmp_path.joinpath, repr, lambda _: "/a new/place")
    found, wanted = (digest_value(v, root="", stored=True) for v in (loaded, make("/a new/place")))
    assert found.digest == wanted.digest


@pytest.mark.parametrize(
    ("where", "place"),
    [
        ({"location": "s3://bucket/t/day=1/part.csv"}, "bucket/t/day=1/part.csv"),
        ({"location": "https://me:pw@host:80/cats/part.csv?a=b/c"}, "host_80/cats/part.csv"),
        ({"location": "s3://bucket/../..//part.csv"}, "bucket/part.csv"),
        ({"origin": "/mnt/cats/part.csv"}, "mnt/cats/part.csv"),
        ({}, "part.csv"),
    ],
)
def test_a_copy_lies_under_the_names_of_its_folders(where, place):
    assert relative_place(Value(FILE, name="part.csv", **where)) == place
