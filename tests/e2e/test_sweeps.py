"""A sweep makes one run for each combination, and each gives what it would give by itself."""

import os
import signal
import sqlite3
import textwrap
from contextlib import closing

import pytest
from support.projects import wait_until

slow = pytest.mark.slow

GRID = """
{top}
@sw.step({options})
def load():
    executed("load")
    time.sleep(0.2)
    return {value}

@sw.step
def train(data, rate, depth):
    assert depth != 13
    sw.log_metric("score", rate * depth)
    return data, rate * depth

@sw.pipeline
def main(rate: float = 1, depth: int = 1):
    return train(load(), rate, depth)
"""
FOUR = ("--sweep", "rate=0.5,2", "--sweep", "depth=3,5", "-j", "2")


def sweep(project, *flags, **options):
    return project.json("run", "pipeline.py", *flags, **options)


def test_a_shared_step_runs_once_and_a_failure_stops_no_other_run(project):
    project.pipeline(GRID.format(top="", options="", value=1))
    table = project.cli("run", "pipeline.py", "--sweep", "depth=2,13,4", "-j", "2", code=1).stdout
    heading, *rows = (line.split() for line in table.splitlines())
    assert heading[-2:] == ["depth", "train.score"]
    assert [[row[1], *row[3:]] for row in rows] == [
        ["succeeded", "2", "2"],
        ["failed", "13"],
        ["succeeded", "4", "4"],
    ]
    assert project.executions() == {"load": 1}


@slow
@pytest.mark.parametrize(
    ("top", "options", "value", "flags", "loads"),
    [
        ("", "", "time.time()", (), 1),
        ("", "", "1", ("--no-cache",), 1),
        ("", "cache=False", "1", (), 4),
        ("LOG = open('opened.log', 'a')", "", "1", (), 1),
        ("import random; random.seed(1)", "", "random.random()", (), 1),
    ],
)
def test_all_runs_get_the_same_from_a_shared_step(project, top, options, value, flags, loads):
    project.pipeline(GRID.format(top=top, options=options, value=value))
    runs = sweep(project, *FOUR, *flags)
    assert [run["result"][1] for run in runs] == [1.5, 2.5, 6, 10]
    assert len({run["result"][0] for run in runs}) == 1
    assert project.executions() == {"load": loads}
    if "seed" in top:
        assert project.run("--no-cache")["result"][0] == runs[0]["result"][0]
    assert len(project.json("runs", "--where", f"sweep={runs[0]['sweep']}")) == 4


@slow
@pytest.mark.parametrize(("limit", "most"), [("", 3), ("max_parallel: 2", 2), ("env: {A: b}", 3)])
def test_runs_go_side_by_side_within_the_limits(project, limit, most):
    project.write("stepwell.yaml", f"compute: {{__default__: {{backend: local, {limit}}}}}")
    project.pipeline("""
        @sw.step
        def wait(number, part):
            executed("+"), time.sleep(1.2), executed("-")

        @sw.pipeline
        def main(number: int):
            wait(number, "a"), wait(number, "b")
    """)
    sweep(project, "--sweep", "number=1,2,3", "-j", "3")
    assert project.most_at_once() == most


WRITERS = {
    "a model": "time.sleep(0.3); Path('model.txt').write_text(str(number))",
    "an early model": "Path('model.txt').write_text(str(number)); time.sleep(0.3)",
    "a scratch file": (
        "Path('tmp').write_text(str(number)); time.sleep(0.3); "
        "Path(f'{number}.txt').write_text(Path('tmp').read_text()); os.remove('tmp')"
    ),
    "a file outside": "time.sleep(0.3); Path('../model.txt').write_text(str(number))",
}


@slow
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("step", ["train", "(train if number % 2 else fit)"])
def test_runs_that_meet_in_a_file_are_never_mixed(project, writer, step):
    name = "f'{number}.txt'" if "scratch" in writer else "'model.txt'"
    name = "'../model.txt'" if "outside" in writer else name
    project.pipeline(f"""
        @sw.step
        def train(number):
            {WRITERS[writer]}
            return {name}

        @sw.step
        def fit(number):
            return train(number)

        @sw.step
        def evaluate(name):
            time.sleep(0.1)
            return int(Path(name).read_text())

        @sw.pipeline
        def main(number: int):
            return evaluate({step}(number))
    """)
    for _ in range(2):
        runs = sweep(project, "--sweep", "number=1,2,3,4", "-j", "3")
        assert [run["result"] for run in runs] == [1, 2, 3, 4]
    assert project.run("-p", "number=2")["result"] == 2


@slow
def test_a_shared_file_keeps_no_runs_apart(project):
    project.pipeline("""
        @sw.step
        def prepare():
            Path("data.txt").write_text("1")

        @sw.step
        def train(_, number):
            executed("+"), time.sleep(1), executed("-")
            return number * int(Path("data.txt").read_text())

        @sw.pipeline(dynamic=True)
        def inner(ready, number):
            return train(ready, number)

        @sw.pipeline
        def main(number: int):
            return inner(prepare(), number)
    """)
    assert [e["result"] for e in sweep(project, "--sweep", "number=1,2", "-j", "2")] == [1, 2]
    assert project.most_at_once() == 2


@slow
def test_ctrl_c_cancels_the_runs_and_starts_no_more(project):
    project.pipeline("""
        @sw.step
        def wait(number):
            Path(f"began-{number}").touch(), time.sleep(60)

        @sw.pipeline
        def main(number: int):
            wait(number)
    """)
    process = project.start("run", "pipeline.py", "--sweep", "number=1,2,3", "-j", "2")
    wait_until(lambda: len([*project.root.glob("began-*")]) == 2)
    os.killpg(process.pid, signal.SIGINT)
    table = process.communicate(timeout=60)[0]
    assert (process.returncode, table.count("cancelled"), table.count("not started")) == (130, 2, 1)


@slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--sweep", "depth=1,deep"], "doesn't convert"),
        (["--sweep", "dept=1,2"], "Did you mean 'depth'"),
        (["--sweep", "depth=1,"], "lacks a name or a value"),
        (["--sweep", "depth=1,2", "-p", "depth=3"], "both -p and --sweep"),
    ],
)
def test_a_mistake_is_found_before_any_run(project, flags, cause):
    project.pipeline(GRID.format(top="", options="", value=1))
    assert cause in project.cli("run", "pipeline.py", *flags, code=2).stderr
    assert not (project.root / ".stepwell").exists()


HABITS = {
    "cleared": (
        """
        shutil.rmtree("shards", ignore_errors=True), os.makedirs("shards")
        for each in range(n): Path(f"shards/{each}").write_text(str(n))
        """,
        "pass",
        "''.join(each.read_text() for each in Path('shards').iterdir())",
        ["4444", "1", "22", "333"],
    ),
    "database": (
        """
        with closing(sqlite3.connect("x.db", timeout=30)) as db, db:
            db.executescript(f"drop table if exists t; create table t as select {n} as n")
        """,
        "pass",
        "str(sqlite3.connect('x.db', timeout=30).execute('select n from t').fetchone()[0])",
        ["4", "1", "2", "3"],
    ),
    "appended": (
        "Path('r.txt').write_text(f'h{n}')",
        "print(n, end='', file=open('r.txt', 'a'))",
        "Path('r.txt').read_text()",
        ["h44", "h11", "h22", "h33"],
    ),
    "removed": (
        "Path('s').write_text(str(n)) if n % 2 else Path('s').unlink(missing_ok=True)",
        "pass",
        "Path('s').read_text() if Path('s').exists() else 'none'",
        ["none", "1", "none", "3"],
    ),
}


@slow
@pytest.mark.parametrize("habit", HABITS)
def test_each_run_finds_the_files_as_it_left_them(project, habit):
    first, second, answer, expected = HABITS[habit]
    project.pipeline(f"""
import shutil, sqlite3
from contextlib import closing

@sw.step
def first(n):
{textwrap.indent(textwrap.dedent(first), "    ")}

@sw.step
def second(n, _):
    time.sleep(0.05 * n)
    {second}

@sw.step
def answer(n, _):
    return {answer}

@sw.pipeline
def main(n: int = 0):
    return answer(n, second(n, first(n)))
""")
    for _ in range(2):
        runs = sweep(project, "--sweep", "n=4,1,2,3", "-j", "4")
        assert [run["result"] for run in runs] == expected


@slow
def test_runs_go_in_turn_if_the_body_writes_a_file(project):
    project.pipeline("""
        @sw.step
        def read(n): return time.sleep(0.1) or Path("tool.cfg").read_text()

        @sw.pipeline
        def main(n: int = 0):
            Path("tool.cfg").write_text(str(n))
            return read(n)
    """)
    assert [run["result"] for run in sweep(project, "--sweep", "n=1,2,3", "-j", "3")] == [*"123"]


SHARED = {
    "csv": (
        "os.path.exists('rows') or Path('rows').write_text('0 ')",
        "print(n, file=open('rows', 'a'))",
        lambda root: root.joinpath("rows").read_text().split(),
    ),
    "sqlite": (
        "with closing(sqlite3.connect('rows', timeout=30)) as db, db:",
        "    db.executescript(f'create table if not exists t (n); insert into t values ({n})')",
        lambda root: _rows_in(root / "rows"),
    ),
}


def _rows_in(path):
    with closing(sqlite3.connect(path)) as database:
        return [str(n) for (n,) in database.execute("select n from t")]


@slow
@pytest.mark.parametrize("kind", SHARED)
def test_a_file_that_all_runs_add_to_keeps_every_row(project, kind):
    first, second, rows = SHARED[kind]
    project.pipeline(f"""
        import sqlite3
        from contextlib import closing

        @sw.step
        def prepare(n):
            Path("model").write_text(str(n))
            if not os.path.exists("cache") and n == 2:
                Path("cache").write_text("")

        @sw.step
        def record(n, _, part):
            time.sleep(0.1 * n)
            {first}
            {second}

        @sw.step
        def look(_): return Path("model").read_text()

        @sw.step
        def end(*parts): return time.sleep(0.2) or parts[-1]

        @sw.pipeline
        def main(n: int = 0):
            ready = prepare(n)
            return end(record(n, ready, "a"), record(n, ready, "b"), look(ready))
    """)
    for values in "1,2,3", "4,5,6":
        runs = sweep(project, "--sweep", f"n={values}", "-j", "2")
        assert [run["result"] for run in runs] == values.split(",")
    assert set(rows(project.root)) - {"0"} == set("123456")
    assert (project.root / "cache").exists()


@slow
@pytest.mark.parametrize("look", ["len(Path('rows').read_text())", "os.path.getsize('rows')"])
@pytest.mark.parametrize("other", ["replaces", "fails", "edits"])
def test_a_longer_file_of_another_run_is_no_addition(project, look, other):
    fails = other == "fails"
    project.pipeline(f"""
        @sw.step
        def begin(n): return time.sleep(1 * (n == 5)) or n

        @sw.step
        def make(n):
            is_there = Path("rows").exists()
            if is_there and {other == "edits"}:
                Path("rows").read_text()
            Path("rows").write_text("x" * n)
            assert not (n == 5 and {other == "fails"})
            return is_there

        @sw.step
        def pause(n, _): time.sleep(2.5 * (n == 2))

        @sw.step
        def count(n, _): return {look}

        @sw.pipeline
        def main(n: int = 0): return count(n, pause(n, make(begin(n))))
    """)
    runs = sweep(project, "--sweep", "n=2,5", "-j", "3", code=int(fails))
    assert [run["result"] for run in runs] == [2, None if fails else 5]


ROWS = """
ROWS = Path("rows")

@sw.step
def begin(n):
    if not ROWS.exists() or n < 0:
        ROWS.write_text(f"h{{n}} ")
    assert n >= 0

@sw.step
def wait(n): return time.sleep(1 * (n < 0)) or n

@sw.step
def add(n, _, mark):
    time.sleep(0.3 * n)
    assert mark == 'a' or ROWS.stat().st_size
    print(f"{{mark}}{{n}}", file=open(ROWS, "a"))

@sw.step
def pause(n, _): time.sleep(1.5)

@sw.step
def read(n, _): return ROWS.read_text().split()

@sw.pipeline
def main(n: int = 0): return {graph}
"""


@slow
def test_rows_stay_once_each_in_a_file_that_a_shared_step_has_begun(project):
    project.pipeline(ROWS.format(graph="add(n, pause(n, add(n, begin(0), 'a')), 'b')"))
    sweep(project, "--sweep", "n=1,3", "-j", "2")
    assert sorted((project.root / "rows").read_text().split()) == ["a1", "a3", "b1", "b3", "h0"]


@slow
def test_a_runs_own_rows_come_back_after_a_failed_run_has_replaced_them(project):
    project.pipeline(ROWS.format(graph="read(n, pause(n, add(n, begin(wait(n)), 'a')))"))
    runs = sweep(project, "--sweep", "n=1,-1", "-j", "2", code=1)
    assert runs[0]["result"] == ["h1", "a1"]
