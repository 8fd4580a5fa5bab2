"""Scripts and notebooks have fingerprints, though their code was loaded before it was pinned."""

import json
import os
import subprocess
import sys

import pytest
from support.code_sandbox import write

REPORT = """
import json, os, pathlib
from stepwell.fingerprint.code.reader import CodeReader
from stepwell.fingerprint.project import Project

def report(step):
    project = Project(pathlib.Path.cwd())
    reader = CodeReader(project, conceal=str, import_reads={}, state=lambda *read: "")
    found = reader.fingerprint(step)
    assert not found.uncheckable, found.uncheckable
    print("PARTS", json.dumps(found.parts))
"""
SCRIPT = """
import dataclasses, logging, queue, random
from stepwell import step
from report import report
log = logging.getLogger(__name__)
@dataclasses.dataclass(frozen=True)
class Config:
    name: str = "a"
WORDS = {"a", "b", "c", Config(), Config("b")}
JOBS = queue.Queue()
exec("def made(x): return x in {'p', 'q', 'r'}")
@step
def run():
    return log, WORDS, JOBS, made, __file__, __name__
def main():
    report(run)
if __name__ == "__main__":
    main()
"""
NOTEBOOK = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in json.loads(sys.argv[1]):
    shell.run_cell(cell, store_history=True).raise_error()
"""


def parts(root, *arguments, hash_seed=0):
    write(root, {"report.py": REPORT})
    env = {**os.environ, "PYTHONHASHSEED": str(hash_seed), "IPYTHONDIR": str(root / ".ipython")}
    done = subprocess.run([sys.executable, *arguments], cwd=root, env=env, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    lines = done.stdout.decode().splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("PARTS ")]


def test_a_script_has_the_fingerprint_of_its_module_in_any_process_and_place(tmp_path):
    here, there = tmp_path / "here", tmp_path / "там и тут"
    write(here, {"train.py": SCRIPT})
    write(there, {"train.py": SCRIPT})
    [script] = parts(here, "train.py", hash_seed=1)
    assert "code:train.run" in script
    assert [script] == parts(there, "-c", "import train; train.main()", hash_seed=2)


def test_a_seed_in_a_script_counts_but_the_rest_of_its_main_does_not(tmp_path):
    def script(seed, label):
        body = f"random.seed({seed}); print({label!r}); report(run)"
        write(tmp_path, {"train.py": SCRIPT.replace("report(run)", body)})
        return parts(tmp_path, "train.py")

    assert script(1, "a") == script(1, "b") != script(2, "b")


def test_a_stale_pyc_is_not_taken_for_its_source(tmp_path):
    def run_with(value):
        write(tmp_path, {"helpers.py": f"def run(): return {value}"})
        os.utime(tmp_path / "helpers.py", (1, 1))
        code = "import sys; sys.dont_write_bytecode = False; import helpers, report"
        return parts(tmp_path, "-c", f"{code}; report.report(helpers.run)")

    run_with(1)
    stale = run_with(2)
    for cached in tmp_path.glob("__pycache__/helpers.*"):
        cached.unlink()
    assert stale != run_with(2)


def test_notebook_cells(tmp_path):
    define = "import math\ndef scale(x):\n    return math.floor(x) * K"
    cells = [
        "from report import report\nimport queue, random\nK = 1\nJOBS = queue.Queue(1)",
        define,
        "def run():\n    return scale(1), JOBS\nreport(run)",
        define.replace("return", "# why\n    return"),
        "%pwd",
        "JOBS = queue.Queue(1)\nimport json\njson.dumps(K)\nreport(run)",
        define + " + 1\nreport(run)",
        define + "\nK = 2\nreport(run)",
        "K = 1\nJOBS = queue.Queue(2)\nreport(run)",
        "JOBS = queue.Queue(1)\nrandom.seed(1)\nreport(run)",
    ]
    first, *later = parts(tmp_path, "-c", NOTEBOOK, json.dumps(cells))
    assert [{name for name, _ in first.items() ^ each.items()} for each in later] == [
        set(),
        {"code:__main__.scale"},
        {"global:__main__.K"},
        {"global:__main__.JOBS"},
        {"code:__main__.<module>"},
    ]


LIBRARIES = """
import dataclasses, re, sqlite3, numpy as np, pandas as pd, polars as pl, duckdb, torch
from joblib import Memory
from rich.console import Console
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from report import report

class Scale(TransformerMixin, BaseEstimator):
    def fit(self, x, y=None, weight=None): return self
    def transform(self, x): return x * {0}
class Net(torch.nn.Module):
    @torch.no_grad()
    def forward(self, x): return x * {0}
@torch.jit.script
def scripted(x): return x * {0}
@Memory("cache").cache
def remembered(): return {0}
MODEL = make_pipeline(FunctionTransformer(lambda x: x * {0}), Scale())
OTHERS = [Console(), duckdb.connect(), sqlite3.connect(":memory:"), pl.col("a") + 1,
          re.compile("a"), torch.device("cpu"), torch.float32, np.float32,
          pd.DataFrame([[1]]), torch.Generator()]
def run(): return Net, scripted, remembered, MODEL, OTHERS
report(run)
"""


@pytest.mark.slow
def test_code_and_globals_of_real_libraries(tmp_path):
    def script(value, hash_seed):
        write(tmp_path, {"train.py": LIBRARIES.format(value)})
        return parts(tmp_path, "-Wignore", "train.py", hash_seed=hash_seed)[0]

    first = script(1, 1)
    assert first == script(1, 2)
    assert {name for name, _ in first.items() ^ script(2, 1).items()} >= {
        f"code:train.{name}"
        for name in ("Scale.transform", "Net.forward", "scripted", "remembered", "<lambda>")
    }
