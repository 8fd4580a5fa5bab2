"""Real libraries: their reads are seen, and their housekeeping raises no false alarm."""

import importlib.util

import pytest

pytestmark = pytest.mark.slow

TABLE = "a,b\n1,2\n3,4\n"
ORDINARY = {
    "sklearn": """
        from sklearn.datasets import load_diabetes
        from sklearn.linear_model import Ridge
        from sklearn.model_selection import cross_val_score
        import joblib, numpy
        cross_val_score(Ridge(), *load_diabetes(return_X_y=True), n_jobs=2)
        joblib.Parallel(2)(joblib.delayed(numpy.sum)(numpy.ones(10**6)) for _ in range(2))
        joblib.dump(Ridge(), "out.x")
    """,
    "pandas": """
        import pandas as pd
        pd.read_csv("x.csv").to_parquet("out.x")
        pd.read_parquet("out.x")
    """,
    "polars": "import polars as pl; pl.scan_csv('x.csv').collect().write_parquet('out.x')",
    "pyarrow": """
        from pyarrow import csv, parquet
        parquet.write_table(csv.read_csv("x.csv"), "out.x")
    """,
    "duckdb": "import duckdb; duckdb.sql(\"COPY (FROM 'x.csv') TO 'out.x'\")",
    "matplotlib": "import matplotlib.pyplot as p; p.plot([1]); p.savefig('out.x', format='svg')",
    "tqdm": "import tqdm; list(tqdm.tqdm(range(9))); Path('out.x').touch()",
    "torch": """
        import torch
        loader = torch.utils.data.DataLoader(torch.ones(8, 2), batch_size=2, num_workers=2)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
        torch.save(model.state_dict(), "out.x")
    """,
}


@pytest.mark.parametrize(
    "library",
    [pytest.param(name, marks=[pytest.mark.long] if name == "torch" else []) for name in ORDINARY],
)
def test_an_ordinary_step_is_reusable(bench, library, monkeypatch, tmp_path):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))  # with no caches yet
    (tmp_path / "home").mkdir()
    body = ORDINARY[library]
    bench.write("x.csv", TABLE)
    begin = {
        "mentioned": [name for name in ("x.csv", "out.x") if name in body],
        "modules": [library],
    }
    for outcome in (bench.run(body, **begin), bench.run(**begin)):
        bench.write(f"unrelated{id(outcome)}.txt")
        assert not bench.broken(outcome)
        assert {kind for kind, _ in outcome.reads} <= {"file", "path", "program"}
        assert (
            set(outcome.footprint.written) == ({"out.x"} if "out.x" in body else set())
            and not outcome.footprint.made
        )
        assert library in outcome.observation.libraries and not outcome.observation.imported
        assert "leaked" not in bench.log
    bench.write("x.csv", TABLE + "5,6\n")
    assert bench.broken(outcome) == ({"x.csv"} if "x.csv" in body else set())


def test_a_duckdb_file(bench):
    def run(sql):
        body = f"import duckdb; c = duckdb.connect('x.duckdb'); c.execute({sql!r}); c.close()"
        return bench.run(body, mentioned=["x.duckdb"], modules=["duckdb"])

    run("CREATE TABLE t AS SELECT 1 AS x")
    select = run("FROM t")
    assert not bench.broken(select)
    assert run("INSERT INTO t VALUES (2)").footprint.changed == ["x.duckdb"]
    assert bench.broken(select) == {"x.duckdb"}


def test_a_librarys_workers_run_code_that_the_key_covers(bench):
    pytest.importorskip("joblib")
    bench.write("x.txt", "one")
    bench.write("work.py", "def work(name): return open(name).read()")
    body = "return joblib.Parallel(2)([joblib.delayed(work.work)('x.txt')])"
    outcome = bench.run(body, "import joblib, work")
    assert outcome.value == ["one"]
    assert ("file", "x.txt") in outcome.reads and ("file", "work.py") not in outcome.reads
    assert outcome.observation.spawned_python and not outcome.observation.imported
