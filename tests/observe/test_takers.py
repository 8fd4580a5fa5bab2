"""Without the tracer, adapters report the files that real libraries open in compiled code."""

import pytest

pytestmark = pytest.mark.slow

FRAME = "import pandas as pd; frame = pd.DataFrame({'x': [1]})"
ARRAY = "import numpy as np; x, y = np.eye(4, dtype='uint8'), np.arange(4) % 2"
# Each has the imports, and pairs of statements that write and read the file `path`.
LIBRARIES = {
    "polars": (
        f"{FRAME}; import polars as pl; frame = pl.from_pandas(frame)",
        ("frame.write_csv(path)", "pl.scan_csv(path).collect()"),
        ("frame.write_parquet(path)", "pl.read_parquet([path])"),
        ("frame.lazy().sink_ipc(path)", "pl.scan_ipc(Path(path)).collect()"),
        ("frame.write_ndjson(path)", "pl.read_ndjson(path)"),
        ("frame.write_csv(path)", "pl.sql(f\"select * from read_csv('{path}')\").collect()"),
    ),
    "pyarrow": (
        f"{FRAME}; import pyarrow as pa; from pyarrow import csv, dataset, parquet",
        ("frame.to_parquet(path)", "pd.read_parquet(path)"),
        ("parquet.write_table(pa.table(frame), path)", "parquet.ParquetFile(path).read()"),
        ("csv.write_csv(pa.table(frame), path)", "dataset.dataset(path, format='csv').to_table()"),
        ("frame.to_feather(path)", "pa.memory_map(path).read()"),
        ("pa.output_stream(path).close()", "pa.OSFile(path).read()"),
    ),
    "duckdb": (
        f"{FRAME}; import duckdb; from duckdb import sql; c = duckdb.connect()",
        ("sql('from frame').write_csv(path)", "c.execute('from read_csv(?)', [path]).fetchall()"),
        ("c.execute(f\"copy frame to '{path}' (format parquet)\")", "c.read_parquet(path).df()"),
        ("frame.to_csv(path)", "duckdb.query(f\"from read_csv('{path}')\").fetchall()"),
    ),
    "h5py": (
        "import h5py\ndef put(path, x):\n  with h5py.File(path, 'w') as f: f['x'] = x",
        ("put(path, [1])", "h5py.File(path).close()"),
        ("put(path, [1]); put('a', h5py.ExternalLink(path, 'x'))", "h5py.File('a')['x'][0]"),
    ),
    "cv2": (
        f"{ARRAY}; import cv2",
        ("cv2.imwrite(path, x)", "cv2.imread(path)"),
        ("cv2.imwrite(path, x)", "cv2.VideoCapture(path).read()"),
        ("cv2.imwrite(path, x)", "cv2.VideoCapture('%d.png').read()"),
    ),
    "scipy": (
        f"{ARRAY}; import scipy.io",
        ("with open(path, 'wb') as f: scipy.io.mmwrite(f, x)", "scipy.io.mmread(path)"),
    ),
    "soundfile": (
        "import soundfile",
        ("soundfile.write(path, [0.0], 8000, format='wav')", "soundfile.read(path)"),
    ),
    "safetensors": (
        f"{ARRAY}; from safetensors.numpy import load_file, save_file",
        ("save_file({'x': x}, path)", "load_file(path)"),
    ),
    "tokenizers": (
        "from tokenizers import BertWordPieceTokenizer, Tokenizer, models",
        ("Path(path).write_text('[UNK]\\n[SEP]\\n[CLS]')", "BertWordPieceTokenizer(path)"),
        ("Path(path).write_text('[UNK]')", "models.WordPiece.from_file(path)"),
        ("Tokenizer(models.BPE()).save(path)", "Tokenizer.from_file(path)"),
    ),
    "xgboost": (
        f"{ARRAY}; import xgboost as xgb; model = xgb.XGBClassifier(n_estimators=1)",
        ("model.fit(x, y).save_model(path)", "model.load_model(path)"),
    ),
    "lightgbm": (
        f"{ARRAY}; import lightgbm as lgb",
        ("lgb.train({}, lgb.Dataset(x, y), 1).save_model(path)", "lgb.Booster(model_file=path)"),
    ),
    "torch": (
        "import torch",
        ("torch.save(torch.ones(1), path)", "torch.load(path)"),
        ("torch.jit.script(torch.nn.ReLU()).save(path)", "torch.jit.load(path)"),
    ),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_paths_that_reach_compiled_code(fallback, library):
    top, *pairs = LIBRARIES[library]
    names = [f"{number}.png" for number in range(len(pairs))]
    fallback.step("exec(statement, globals() | {'path': path})", top, "statement, path")
    for side in (0, 1):
        fallback.start([[pair[side], name] for pair, name in zip(pairs, names, strict=True)])
        for name, outcome in zip(names, fallback.finish(), strict=True):
            assert not outcome.uncheckable
            assert name in (
                {path for _, path in outcome.reads} if side else outcome.footprint.written
            )


def test_a_view_of_a_file_and_of_the_date(bench):
    bench.write("rows.csv", "x\n1\n")
    views = "create view rows as from 'rows.csv'; create view fresh as select today() from rows"
    top = "import duckdb\ndef run(query): return duckdb.connect('x.duckdb').execute(query)"
    bench.run(f"run({views!r}).close()", top)
    outcome = bench.run("run('from rows').close()", top)
    assert ("file", "rows.csv") in outcome.reads and not outcome.uncheckable
    assert [kind for kind, _ in bench.run("run('from fresh').close()", top).uncheckable] == [
        "clock"
    ]


def test_a_file_whose_rows_are_in_the_cache_of_datasets(traced, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    traced.write("rows.csv", "x\n1\n")
    traced.step("datasets.load_dataset('csv', data_files='rows.csv')", "import datasets")
    traced.start([[], []])
    reads = traced.finish()[1].reads
    assert {kind for kind, subject in reads if subject == "rows.csv"} == {"file"}


@pytest.mark.parametrize(("call", "counts"), [("exists", False), ("modified", True)])
def test_fsspec_gives_out_a_time_only_when_asked(bench, call, counts):
    bench.write("x")
    outcome = bench.run(f"fsspec.filesystem('file').{call}('x')", "import fsspec")
    assert (("mtime", "x") in outcome.reads) == counts


@pytest.mark.parametrize(("call", "counts"), [("name", False), ("date_of_birth", True)])
def test_faker_asks_for_the_date_only_for_dates(bench, call, counts):
    assert bool(bench.run(f"import faker; return faker.Faker().{call}()").uncheckable) == counts


@pytest.mark.parametrize(("call", "counts"), [("[1], desc=f'{%s}'", False), ("[%s]", True)])
def test_a_progress_bar_gives_back_its_items_and_only_shows_its_label(bench, call, counts):
    top = "from datetime import date; from tqdm import tqdm"
    outcome = bench.run(f"return str(list(tqdm({call % 'date.today()'})))", top)
    assert bool(outcome.uncheckable) == counts


def test_the_date_in_a_chat_template(traced):
    top = "from transformers.utils.chat_template_utils import render_jinja_template as render"
    outcome = traced.run("""return render([[]], chat_template='{{ strftime_now("%Y") }}')""", top)
    assert [kind for kind, _ in outcome.uncheckable] == ["clock"]


def test_a_font_that_pillow_opens(fallback):
    from PIL import ImageFont

    (fallback.root / "a.ttf").write_bytes(ImageFont.load_default(9).font_bytes)
    outcome = fallback.run("ImageFont.truetype('ftt.a'[::-1])", "from PIL import ImageFont")
    assert ("file", "a.ttf") in outcome.reads
