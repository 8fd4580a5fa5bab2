"""Steps that write are reused on a second run and in a fresh checkout, unless that is stale."""

import shutil

import pytest

TOP = "import glob, shutil, tempfile\ndef save(path='out/x'): Path(path).write_text('1')"
WRITERS = [
    "os.makedirs('out', exist_ok=True); save()",
    "Path('out').mkdir(parents=True, exist_ok=True); save(); open('out/x').read()",
    "if not os.path.exists('out'):\n    os.mkdir('out')\nsave()",
    "os.makedirs('out', exist_ok=True)\nif Path('out/x').exists():\n    os.remove('out/x')\nsave()",
    "os.makedirs('out', exist_ok=True); Path('out/x').unlink(missing_ok=True); save()",
    "os.makedirs('out', exist_ok=True); save('out/x.tmp'); os.replace('out/x.tmp', 'out/x')",
    "os.makedirs('out', exist_ok=True); save(); os.listdir('out'); os.path.getsize('out/x')",
    "glob.glob('out/*.csv'); os.makedirs('out', exist_ok=True); Path('out/x').touch()",
    "os.makedirs('out', exist_ok=True); glob.glob('out/*.csv'); save()",
    "os.makedirs('out', exist_ok=True); Path('out/x').unlink(True); open('out/x', 'a').write('1')",
    "os.makedirs('out', exist_ok=True)\nif os.path.exists('out/x'):\n    os.remove('out/x')\n"
    "import sqlite3; c = sqlite3.connect('out/x'); c.execute('CREATE TABLE t (x)'); c.close()",
    "shutil.rmtree('out', ignore_errors=True); os.mkdir('out'); save()",
    "if os.path.isdir('out'):\n    shutil.rmtree('out')\nos.mkdir('out'); save()",
    "shutil.rmtree('out', True); d = tempfile.mkdtemp(dir='.')\n"
    "save(d + '/x'); os.rename(d, 'out')",
    "os.makedirs('out', exist_ok=True); d = tempfile.mkdtemp(); save(d + '/x')\n"
    "shutil.copy(d + '/x', 'out'); shutil.rmtree(d)",
]


@pytest.mark.parametrize("body", WRITERS)
def test_outputs_are_no_inputs(bench, body):
    for outcome in (bench.run(body, TOP), bench.run()):
        assert outcome.footprint.written == ["out/x"]
        assert not bench.broken(outcome)
        shutil.move(bench.root / "out", bench.scratch / "out")
        assert not bench.broken(outcome)
        shutil.move(bench.scratch / "out", bench.root / "out")


COUNTERS = [
    "n = int(open('n').read()) if os.path.exists('n') else 0\nPath('n').write_text(str(n + 1))",
    "try: n = int(open('n').read())\nexcept OSError: n = 0\nPath('n').write_text(str(n + 1))",
    "if not Path('n').exists():\n    Path('n').write_text('0')\n"
    "Path('n').write_text(str(int(Path('n').read_text()) + 1))",
    "open('n', 'a').write('x'); return open('n').read()",
    "f = open('n', 'a+'); f.write('x'); f.seek(0); return f.read()",
    "first = False\nif not Path('n').exists():\n    first = True\n"
    "else:\n    open('n').read()\nopen('n', 'a').write('x')",
    "os.makedirs('d', exist_ok=True); Path('d', str(len(os.listdir('d')))).touch()",
    "n = len(list(Path('d').glob('*.csv'))); os.makedirs('d', exist_ok=True)\n"
    "open(f'd/{n}.csv', 'w')",
    "n = sum(len(each[2]) for each in os.walk('d'))\n"
    "os.makedirs('d', exist_ok=True); open(f'd/{n}', 'w')",
    "open('n', 'a').write('x'); return os.path.getsize('n')",
    "import sqlite3; c = sqlite3.connect('n'); c.executescript("
    "'CREATE TABLE IF NOT EXISTS t (x); INSERT INTO t VALUES (1)'); c.close()",
]


@pytest.mark.parametrize("body", COUNTERS)
def test_a_step_that_builds_on_its_last_run_runs_again(bench, body):
    assert bench.broken(bench.run(body))
    assert bench.broken(bench.run())


def test_a_look_whose_answer_is_kept_is_no_guard(bench):
    outcome = bench.run("if not (had := os.path.exists('x')): open('x', 'w')\nreturn had")
    assert bench.broken(outcome) == {"x"}


def test_a_listing_that_failed_before_the_folder_was_made(bench):
    assert bench.broken(bench.run("try: os.listdir('d')\nexcept OSError: os.mkdir('d')")) == {"d"}


def test_a_write_that_failed_for_want_of_a_folder(bench):
    outcome = bench.run("try: open('d/x', 'w')\nexcept OSError: pass")
    bench.write("d/y")
    assert bench.broken(outcome) == {"d"}


def test_a_removal_that_failed_hides_no_read(bench):
    bench.write("x", "one")
    outcome = bench.run("try: os.rmdir('x')\nexcept OSError: open('x').read()")
    assert outcome.reads == {("file", "x")}


def test_a_hand_made_cache_becomes_an_input(bench):
    body = """
        if os.path.exists("cache"):
            return open("cache").read()
        Path("cache").write_text("1")
    """
    assert bench.broken(bench.run(body)) == {"cache"}
    second = bench.run()
    assert second.reads == {("file", "cache")} and not bench.broken(second)


def test_what_is_fetched_once_is_an_output(bench):
    body = """
        if not os.path.exists("data"):
            text = "1"
            Path("data").write_text(text)
        return open("data").read()
    """
    outcome = bench.run(body)
    assert outcome.footprint.written == ["data"] and not bench.broken(outcome)


def test_logs_and_temporary_files_leave_no_mark(bench, monkeypatch, tmp_path):
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    body = """
        import logging, tempfile
        logging.basicConfig(filename="run.log")
        logging.warning("done")
        with tempfile.TemporaryDirectory(dir=".") as folder:
            Path(folder, "x").write_text("1")
            os.listdir(folder), os.path.exists(f"{folder}/y")
        Path(tempfile.mkdtemp(), "left behind").write_text("1")
        open(tempfile.mkstemp()[1]).read()
        tempfile.TemporaryFile().close()
    """
    for outcome in (bench.run(body), bench.run()):
        assert not (outcome.reads or outcome.footprint.written or outcome.footprint.made)


def test_a_deleted_file_must_stay_deleted(bench):
    bench.write("old")
    outcome = bench.run("Path('old').unlink(missing_ok=True)")
    assert outcome.footprint.removed == ["old"] and not bench.broken(outcome)
    missed = bench.run()
    bench.write("old")
    assert bench.broken(missed) == {"old"}


@pytest.mark.parametrize(
    "body",
    [
        "os.rename('inbox/a', 'done')",
        "os.rename('inbox', 'done')",
        "open('inbox/a').read(); os.remove('inbox/a')",
        "[path.unlink() for path in Path('inbox').iterdir()]",
        "import shutil; os.listdir('inbox'); shutil.rmtree('inbox')",
    ],
)
def test_a_step_that_consumes_its_input_is_not_stored(bench, body):
    bench.write("inbox/a", "one")
    assert bench.run(body).footprint.changed


def test_a_stray_file_in_a_listed_output_folder_counts(bench):
    outcome = bench.run("os.makedirs('out', exist_ok=True); save(); os.listdir('out')", TOP)
    bench.write("out/stray")
    assert bench.broken(outcome) == {"out"}


def test_folders_and_links_are_made(bench):
    body = """
        os.makedirs("a/b", exist_ok=True)
        Path("latest").unlink(missing_ok=True)
        os.symlink("a/b", "latest")
        Path("latest/x").write_text("1")
    """
    for outcome in (bench.run(body), bench.run()):
        assert {"a/b", "latest"} <= set(outcome.footprint.made)
        assert outcome.footprint.written == ["a/b/x"] and not bench.broken(outcome)
