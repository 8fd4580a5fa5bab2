"""Each way of reading is seen, holds while nothing changes, and breaks when something does."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest

from stepwell.observe.scope import PathScope

READERS = [
    "open('data/x.txt').read()",
    "Path('data/x.txt').resolve().read_bytes()",
    "open('data/../data/./x.txt', 'r+').read()",
    "os.chdir('data'); open(b'x.txt').read()",
    "os.open('x.txt', os.O_RDONLY, dir_fd=os.open('data', os.O_RDONLY))",
    "import mmap; f = open('data/x.txt'); mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)",
    "import threading; t = threading.Thread(target=open, args=['data/x.txt']); t.start(); t.join()",
    "os.fork() or (open('data/x.txt'), os._exit(0)); os.wait()",
    "import shutil; shutil.copy2('data/x.txt', 'copy.txt')",
    "os.link('data/x.txt', 'hard.txt')",
    "os.symlink('data', 'soft'); open('soft/x.txt').read(); os.remove('soft')",
    "import linecache; linecache.getline('data/x.txt', 1)",
    "os.closerange(3, 1000); open('data/x.txt').read()",
]


@pytest.mark.parametrize("body", READERS)
def test_a_file_counts_by_content(bench, body):
    path = bench.write("data/x.txt", "one")
    outcome = bench.run(body)
    mode = {("executable", "data/x.txt")} if "copy2" in body else set()
    assert outcome.reads == {("file", "data/x.txt"), *mode}
    os.utime(path, (1, 1))
    assert not bench.broken(outcome)
    path.write_text("two")
    os.utime(path, (1, 1))
    assert bench.broken(outcome) == {"data/x.txt"}


@pytest.mark.parametrize("name", ["a b\n.txt", "данные.csv", os.fsdecode(b"\xff.bin"), "x" * 250])
def test_odd_names(bench, name):
    bench.write(f"{'d' * 200}/{name}", "one")
    outcome = bench.run(f"[open(path).read() for path in Path({'d' * 200!r}).iterdir()]")
    assert outcome.reads == {("listing", "d" * 200), ("file", f"{'d' * 200}/{name}")}
    assert not bench.broken(outcome)


def test_a_file_outside_the_project_keeps_its_whole_path(bench):
    path = bench.write("../elsewhere/x.txt", "one").resolve()
    assert bench.run("open('../elsewhere/x.txt').read()").reads == {("file", str(path))}


@pytest.mark.parametrize(
    "body",
    [
        "os.path.exists('x')",
        "Path('x').is_file()",
        "os.access('x', os.R_OK)",
        "import glob; glob.glob('x')",
        "try: open('x')\nexcept OSError: pass",
    ],
)
def test_an_absent_path_counts(bench, body):
    outcome = bench.run(body)
    assert not bench.broken(outcome)
    bench.write("x")
    assert bench.broken(outcome) == {"x"}


@pytest.mark.parametrize(
    ("body", "broken"),
    [
        ("os.path.exists('x')", set()),
        ("Path('x').is_file()", set()),
        ("os.path.getsize('x')", {"x"}),
        ("[entry.stat().st_size for entry in os.scandir()]", {"x"}),
        ("Path('x').exists() and Path('x').stat().st_size", {"x"}),
    ],
)
def test_a_size_counts_if_it_may_have_been_seen(bench, body, broken):
    bench.write("x", "1")
    outcome = bench.run(body)
    bench.write("x", "22")
    assert bench.broken(outcome) == broken


@pytest.mark.parametrize(
    "body",
    ["os.listdir('data')", "list(os.walk('data'))", "list(Path('data').iterdir())"],
)
def test_a_listing_counts_by_names(bench, body):
    bench.write("data/a.csv")
    outcome = bench.run(body)
    bench.write("data/a.csv", "edited")
    bench.write("data/__pycache__/m.pyc")
    assert not bench.broken(outcome)
    bench.write("data/b.txt")
    assert bench.broken(outcome) == {"data"}


@pytest.mark.parametrize(
    ("body", "new"),
    [
        ("import glob; glob.glob('data/*.csv')", "data/b.csv"),
        ("import glob; glob.glob('*.csv', root_dir='data')", "data/b.csv"),
        ("import glob; glob.glob('data/**/*.csv', recursive=True)", "data/new/b.csv"),
        ("import glob; glob.glob('data/*/*.csv')", "data/sub/b.csv"),
        ("list(Path('data').glob('*.csv'))", "data/b.csv"),
        ("list(Path().glob('data/*.csv'))", "data/b.csv"),
        ("list(Path('data').glob('*.csv')), list(Path('data').glob('b.txt'))", "data/b.txt"),
        ("list(Path('data').rglob('*.csv'))", "data/sub/b.csv"),
        ("list(Path('data').rglob('b.csv'))", "data/new/b.csv"),
        ("list(Path('data').glob('*.csv')); os.listdir('data/sub')", "data/sub/b.txt"),
    ],
)
def test_a_glob_counts_by_what_it_matches(bench, body, new):
    bench.write("data/a.csv")
    bench.write("data/sub/a.csv")
    outcome = bench.run(body)
    bench.write("notes.md")
    if "*/*.csv'" not in body or "**" in body:
        bench.write("data/notes.md")
    assert not bench.broken(outcome)
    bench.write(new)
    assert bench.broken(outcome)


@pytest.mark.parametrize(
    "body",
    [
        "open('current/x').read()",
        "Path('current/x').resolve().read_text()",
        "os.readlink('current')",
        "os.listdir('current')",
        "os.chdir('current'); open('x').read()",
    ],
)
def test_a_link_that_is_pointed_elsewhere(bench, body):
    bench.write("v1/x", "one")
    bench.write("v2/x", "two")
    bench.write("v2/y")
    (bench.root / "current").symlink_to("v1")
    outcome = bench.run(body)
    assert not bench.broken(outcome)
    (bench.root / "current").unlink()
    (bench.root / "current").symlink_to("v2")
    assert bench.broken(outcome)


def test_reads_hold_in_another_checkout(bench):
    bench.write("data/x.txt", "one")
    outcome = bench.run("(Path(__file__).resolve().parent / 'data/x.txt').read_text()")
    bench.root = shutil.move(bench.root, bench.root.with_name("moved"))
    assert ("file", "data/x.txt") in outcome.reads
    assert not bench.broken(outcome)


@pytest.mark.parametrize("body", ["open('x').read()", "os.listdir('.')", "os.path.exists('y')"])
def test_a_change_after_the_read_is_reported(bench, body):
    bench.write("x", "one")
    observation = bench.run(body).observation
    bench.write("x", "two")
    bench.write("y")
    assert bench.files.footprint(observation).changed


def test_declared_inputs_and_own_folders_are_no_reads(bench):
    folder = bench.write("../data/x.txt", "one").resolve().parent
    body = f"""
        for path in Path({str(folder)!r}).resolve().iterdir():
            Path({str(bench.scratch)!r}, path.name).write_text(path.read_text())
        with watch.muted():
            open("steps.py").read()
    """
    outcome = bench.run(body, declared=[str(folder)])
    assert not outcome.reads and not outcome.footprint.written
    assert outcome.observation.shareable


def test_a_write_to_a_declared_input_is_seen(bench):
    path = bench.write("x.txt", "one")
    outcome = bench.run("Path('x.txt').write_text('two')", declared=[str(path)])
    assert outcome.footprint.written == ["x.txt"]


def test_data_beside_a_librarys_cache_counts(bench, monkeypatch):
    path = bench.write("../shared/x.txt").resolve()
    bench.write("../shared/hub/model")
    monkeypatch.setenv("HF_HOME", str(path.parent))
    outcome = bench.run("open('../shared/x.txt'), open('../shared/hub/model')")
    assert outcome.reads == {("file", str(path))}


@pytest.mark.parametrize(
    ("root", "ignored"),
    [
        ("elsewhere", {"lib/data.csv", "ssl/openssl.cnf"}),
        ("env", set()),
        ("env/pipelines", set()),
    ],
)
@pytest.mark.parametrize("prefix", ["env", "link"])
def test_a_users_files_in_pythons_environment_count(tmp_path, monkeypatch, prefix, root, ignored):
    folder = tmp_path.resolve()
    (folder / "env").mkdir()
    (folder / "link").symlink_to("env")
    monkeypatch.setattr(sys, "prefix", str(folder / prefix))
    scope = PathScope(folder / root, ())
    names = ("lib/data.csv", "ssl/openssl.cnf", "ssl/client.pem", "ssl/openssl.cnf.old")
    assert {name for name in names if scope.ignores(f"{folder}/env/{name}")} == ignored


def test_files_that_are_only_named_like_a_librarys_count(bench):
    names = ("conf/wandb/default.yaml", "books/2024", "books/2024-journal", "logs/wandb/run-1/a")
    for name in names:
        bench.write(name, "one")
    outcome = bench.run("[p.read_bytes() for p in Path().glob('[a-z]*/**/*') if p.is_file()]")
    assert {subject for kind, subject in outcome.reads if kind == "file"} == set(names)
    bench.write("books/2024-wal")
    bench.write("books/wandb/default.yaml")
    assert bench.broken(outcome) >= {"books", "books/**"}


def test_a_glob_that_excludes_a_capital_still_sees_the_small_letter(bench):
    bench.write("data/b")
    outcome = bench.run("import glob; glob.glob('data/[!A]*')")
    bench.write("data/a")
    assert bench.broken(outcome) == {"data/[!A]*"}


STATS = """
    def answer(call, path, **options):
        try:
            found = call(path, **options)
        except (OSError, ValueError, TypeError) as error:
            return repr(error), str(error), getattr(error, "filename", ""), error.__context__
        return found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns

    def answers():
        names = ["a.txt", "./a.txt", "a.txt/", "a.txt/x", "no", "no/../a.txt", "", ".", "in/.."]
        names += ["link", "link/", "link/../a.txt", "dangling", "loop", "x" * 300, "a\\0", b"no"]
        names += [Path("no"), Path("link"), os.path.abspath("a.txt"), os.path.abspath("no"), None]
        calls = (os.stat, {}), (os.lstat, {}), (os.stat, {"follow_symlinks": False})
        calls += ((os.lstat, {"follow_symlinks": True}),)
        return [answer(call, name, **options) for name in names for call, options in calls]
"""


def test_a_watched_stat_answers_as_an_unwatched_one(bench, monkeypatch):
    bench.write("a.txt", "text")
    bench.write("in/deep/b.txt")
    for name, target in {"link": "in/deep", "dangling": "no", "loop": "loop"}.items():
        (bench.root / name).symlink_to(target)
    watched = bench.run("return answers()", top=STATS).value
    monkeypatch.chdir(bench.root)
    exec((bench.root / "steps.py").read_text(), unwatched := {})
    assert watched == unwatched["answers"]()


def test_a_pipe_is_uncheckable(bench):
    os.mkfifo(bench.root / "pipe")
    outcome = bench.run("os.open('pipe', os.O_RDONLY | os.O_NONBLOCK)")
    assert outcome.uncheckable == {("path", "pipe")}


def test_an_inherited_file_is_a_read(bench):
    bench.write("x.txt", "one\ntwo\n")
    top = "FD = os.open('x.txt', os.O_RDONLY); os.read(FD, 4); BEGIN = {'inherited': [FD]}"
    outcome = bench.run("return os.read(FD, 9)", top)
    assert (outcome.value, outcome.reads) == (b"two\n", {("file", "x.txt")})


SELECT = """
    import sqlite3
    database = sqlite3.connect("x.db")
    rows = database.execute("SELECT * FROM t").fetchall()
    database.close()
"""


def connect(bench, mode):
    database = sqlite3.connect(bench.root / "x.db", isolation_level=None)
    database.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE IF NOT EXISTS t (x)")
    return closing(database)


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_sqlite_select_is_a_read_and_insert_a_change(bench, mode):
    with connect(bench, mode):
        pass
    outcome = bench.run(SELECT)
    assert not bench.broken(outcome) and not outcome.footprint.written
    insert = bench.run(
        SELECT.replace(
            'SELECT * FROM t")',
            'INSERT INTO t VALUES (1)"); database.commit(); database.execute("SELECT 1")',
        )
    )
    assert insert.footprint.changed == ["x.db"]
    assert bench.broken(outcome) == {"x.db"}


def test_sqlite_commits_count_and_checkpoints_do_not(bench, tmp_path):
    with connect(bench, "wal") as database:
        database.execute("INSERT INTO t VALUES (1)")
        for name in ("x.db", "x.db-wal"):
            shutil.copy(bench.root / name, tmp_path)
        database.execute("INSERT INTO t VALUES (2)")
        later = (bench.root / "x.db-wal").read_bytes()
    for name in ("x.db", "x.db-wal"):  # as a writer that crashed leaves them
        shutil.copy(tmp_path / name, bench.root)
    outcome = bench.run(SELECT)
    assert not (bench.root / "x.db-wal").exists()
    if bench.observer == "python":  # it can't tell the checkpoint from a write
        assert outcome.footprint.changed == ["x.db"]
        outcome = bench.run()
    assert not bench.broken(outcome)
    for name in ("x.db", "x.db-wal"):
        shutil.copy(tmp_path / name, bench.root)
    assert not bench.broken(outcome)
    (bench.root / "x.db-wal").write_bytes(later)
    assert bench.broken(outcome) == {"x.db"}


def test_what_a_signal_handler_raises_during_a_stat_reaches_the_step(bench):
    top = """
        import signal, time
        def interrupt(*_): raise TimeoutError
        def look_until_interrupted():
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                os.stat("x.txt")
            time.sleep(0.01)
            open("lost")
    """
    body = """
        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(30):
            try: look_until_interrupted()
            except TimeoutError: pass
    """
    bench.write("x.txt")
    bench.write("lost")
    assert {subject for _, subject in bench.run(body, top).reads} == {"x.txt"}


def test_native_reads_are_traced(traced):
    traced.write("x.txt", "one")
    outcome = traced.run("import ctypes; ctypes.CDLL(None).open(b'x.txt', 0)")
    assert outcome.reads == {("file", "x.txt")}


@pytest.mark.parametrize("mention", ["data/x.csv", "data", "data/*.csv", "FROM 'data/x.csv'"])
def test_the_fallback_counts_paths_that_are_mentioned(fallback, mention):
    fallback.write("data/x.csv", "one")
    outcome = fallback.run("pass", mentioned=[mention, "/", ".", "mse"], modules=["unknown"])
    assert not fallback.broken(outcome) and outcome.observation.shareable
    fallback.write("data/x.csv", "two")
    fallback.write("mse")
    assert fallback.broken(outcome) == {"data/x.csv"}


@pytest.mark.parametrize("mention", ["out/x.bin", "out"])
def test_the_fallback_takes_a_mentioned_file_that_appears_as_written(fallback, mention):
    body = """
        os.makedirs("out", exist_ok=True)
        libc = ctypes.CDLL(None)
        libc.write(libc.creat(b"out/x.bin", 0o600), b"1", 1)
    """
    fallback.step(body, "import ctypes")
    for _ in range(2):
        outcome = fallback.run(mentioned=[mention], modules=["unknown"])
        assert outcome.footprint.written == ["out/x.bin"] and not fallback.broken(outcome)
        os.utime(fallback.root / "out/x.bin", (1, 1))


def test_the_debug_log_says_what_the_events_count_as(bench, monkeypatch, capfd):
    bench.write("in.txt", "1")
    monkeypatch.setattr("stepwell.model.debug._is_on", True)
    bench.run("Path('out.txt').write_text(open('in.txt').read())")
    log = capfd.readouterr().err
    assert f"observed on {bench.root}/in.txt: read\n" in log
    assert "counts as read: file in.txt\n" in log
    assert "counts as written: out.txt\n" in log
