"""A step ends as a script does, and what was opened at import gets each line once."""

import bz2
import gzip
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

FRESH = "import threading; threading.Thread(target=time.sleep, args=[99], daemon=True).start()"
WRITERS = """
    import atexit, bz2, gzip, logging, logging.handlers, shutil, tempfile
    START
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    logging.basicConfig(filename="train.log", filemode="w", level="INFO", format="%(message)s")
    late = logging.FileHandler("late.txt", "w", delay=True)
    logging.root.addHandler(logging.handlers.MemoryHandler(100, target=late))
    logging.info("head")
    TABLE, ROWS = open("out/table.csv", "w"), open("rows.log", "a")
    PACKED, SQUEEZED = gzip.open("rows.gz", "wt"), bz2.open("rows.bz2", "wt")
    for file in (TABLE, ROWS, PACKED, SQUEEZED):
        file.write("head\\n")
    atexit.register(lambda: print("foot", file=TABLE, flush=True))
    SCRATCH = tempfile.TemporaryDirectory()

    @sw.step
    def item(n):
        logging.info(n)
        for file in (TABLE, ROWS, PACKED, SQUEEZED):
            file.write(f"{n}\\n")

    @sw.step(cache=False)
    def last(_):
        return os.path.isdir(SCRATCH.name)

    @sw.pipeline
    def main(count: int = 4): return last(item.map(range(count)))
"""


def written(project):
    root = project.root
    names = ("train.log", "late.txt", "out/table.csv", "rows.log")
    found = {name: (root / name).read_bytes() for name in names}
    found["rows.gz"] = gzip.decompress((root / "rows.gz").read_bytes())
    found["rows.bz2"] = bz2.decompress((root / "rows.bz2").read_bytes())
    return {name: sorted(text.decode().split()) for name, text in found.items()}


def once_each(count):
    lines = [*map(str, range(count)), "head"]
    names = ("train.log", "late.txt", "rows.log", "rows.gz", "rows.bz2")
    return dict.fromkeys(names, lines) | {"out/table.csv": sorted([*lines, "foot"])}


@pytest.mark.parametrize(
    ("start", "config"),
    [
        pytest.param("", "", id="fork"),
        pytest.param(FRESH, "", id="fresh"),
        pytest.param("", "observe: python", id="python", marks=pytest.mark.slow),
        pytest.param(
            "", "compute: {__default__: {env: {ANY: thing}}}", id="job", marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.slow
def test_what_is_opened_at_import_gets_each_line_once(project, start, config):
    project.write("stepwell.yaml", config)
    project.pipeline(WRITERS.replace("START", start))
    assert project.run("-j", "2")["result"] is True
    assert written(project) == once_each(4)

    assert project.json("plan", "pipeline.py")["steps"][0]["status"] == "reused"
    project.cli("check", "pipeline.py")
    assert written(project) == once_each(4)

    (project.root / "rows.log").unlink()
    assert project.run("-p", "count=5").step("item")["items"]["reused"] == 4
    assert written(project) == once_each(5)


@pytest.mark.parametrize("start", ["", FRESH], ids=["fork", "fresh"])
def test_a_second_import_replaces_nothing(project, start):
    project.pipeline(f"""
        import shutil
        {start}
        Path("table.tmp").write_text("head ")
        os.replace("table.tmp", "table.txt")
        os.write(os.open("raw.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), b"head ")
        Path("latest").unlink(missing_ok=True)
        os.symlink("table.txt", "latest")
        if os.path.exists("out"):
            os.rename("out", "old")
        os.makedirs("out/plots")
        Path("staged").mkdir()
        Path("staged/rows.txt").write_text("head ")
        shutil.rmtree("final", ignore_errors=True)
        os.rename("staged", "final")

        @sw.step
        def row(n, _=None):
            for name in ("table.txt", "raw.txt", "final/rows.txt"):
                with open(name, "a") as file:
                    print(n, file=file)

        @sw.pipeline
        def main(): row(2, row(1))
    """)
    project.run()
    project.cli("plan", "pipeline.py")
    for name in ("latest", "raw.txt", "final/rows.txt"):
        assert (project.root / name).read_text().split() == ["head", "1", "2"]
    assert not {"table.tmp", "staged", "old"} & {path.name for path in project.root.iterdir()}


def test_an_exit_handler_that_misses_what_steps_collected_is_named(project):
    project.pipeline("""
        import atexit

        ROWS = []

        @atexit.register
        def save(): Path("rows.txt").write_text(str(ROWS))

        @sw.step
        def train():
            ROWS.append(1)
            return 1

        @sw.pipeline
        def main(): train()
    """)
    for _ in ("cold", "reused"):
        said = project.cli("run", "pipeline.py").stderr
        assert "ROWS" in said and "the exit handler save" in said


def test_items_that_share_a_process_and_an_open_file_each_get_their_lines_back(project):
    project.pipeline("""
        import logging

        logging.root.addHandler(logging.FileHandler("late.txt", delay=True))

        @sw.step
        def logs(n): logging.warning(n)

        @sw.step
        def native(n):
            own = logging.getLogger("own")
            if not hasattr(own, "fd"):
                own.fd = os.open("native.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            os.write(own.fd, b"%d\\n" % n)

        @sw.pipeline
        def main(): logs.map(range(6)), native.map(range(6))
    """)
    for status in ("ran", "reused"):
        assert set(project.run("-j", "1").statuses.values()) == {status}
        for path in (project.root / "late.txt", project.root / "native.txt"):
            assert path.read_text().split() == list("012345")
            path.unlink()


def test_a_script_goes_on_writing_after_its_steps(project):
    project.pipeline("""
        OUT = open("out.txt", "w")

        @sw.step
        def row(n): print(n, file=OUT)

        @sw.pipeline
        def main(): row(1)

        if __name__ == "__main__":
            print("head", file=OUT)
            sw.run(main), sw.run(main)
            print("foot", file=OUT)
            OUT.seek(0), OUT.write("H")
    """)
    project.call(sys.executable, "pipeline.py")
    assert (project.root / "out.txt").read_text().split() == ["Head", "1", "1", "foot"]


def test_a_step_is_finished_before_it_is_stored(project):
    project.pipeline("""
        import atexit, gzip, multiprocessing, shutil, tempfile, threading, weakref, zipfile
        from concurrent.futures import ThreadPoolExecutor

        def save(name):
            time.sleep(0.2)
            Path(name).write_text("whole")

        @sw.step
        def threads():
            threading.Thread(target=save, args=["thread.txt"]).start()
            ThreadPoolExecutor().submit(save, "pool.txt")
            multiprocessing.Process(target=save, args=["process.txt"]).start()
            multiprocessing.Process(target=time.sleep, args=[99], daemon=True).start()

        @sw.step
        def buffers():
            held = [open("buffer.txt", "w"), gzip.open("packed.gz", "wt")]
            for file in held:
                file.write("whole")
            held += [zipfile.ZipFile("packed.zip", "w"), held]
            held[2].writestr("a", "whole")

        @sw.step
        def handler(n):
            atexit.register(save, f"handler{n}.txt")
            weakref.finalize(sys, save, f"finalizer{n}.txt")
            folder = tempfile.mkdtemp()
            atexit.register(lambda: shutil.rmtree(folder))
            Path(folder, "model").write_text("fitted")
            return sw.File(f"{folder}/model")

        @sw.step
        def read(files): return [file.read_text() for file in files]

        @sw.pipeline
        def main():
            threads(), buffers()
            return read(handler.map([0, 1]))
    """)
    project.env["TMPDIR"] = str(project.write("../temp/_", "").parent.resolve())
    texts = ["thread", "pool", "process", "buffer", "handler0", "handler1", "finalizer1"]
    for status in ("ran", "reused"):
        run = project.run("-j", "2")
        assert run["result"] == ["fitted", "fitted"]
        assert set(run.statuses.values()) == {status}
        for name in texts:
            assert (project.root / f"{name}.txt").read_text() == "whole"
        assert gzip.decompress((project.root / "packed.gz").read_bytes()) == b"whole"
        with zipfile.ZipFile(project.root / "packed.zip") as archive:
            assert archive.read("a") == b"whole"
        for path in (*project.root.glob("*.txt"), *project.root.glob("packed.*")):
            path.unlink()


def test_lines_stay_whole_and_queues_are_drained(project):
    project.pipeline("""
        import atexit, logging, logging.handlers, queue

        class Rows(list):
            def flush(self):
                with open("rows.txt", "a") as file:
                    file.writelines(self)
                self.clear()

        ROWS, LARGE, records = Rows(), open("large.txt", "w"), queue.Queue()
        atexit.register(ROWS.flush)
        logging.root.addHandler(logging.handlers.QueueHandler(records))
        logging.handlers.QueueListener(records, logging.FileHandler("queued.txt", "w")).start()

        @sw.step
        def item(n):
            ROWS.append(f"{n} 0\\n")
            for line in range(5000):
                print(n, line, file=LARGE)
            for line in range(100):
                logging.warning("%s %s", n, line)

        @sw.pipeline
        def main(): item.map(range(3))
    """)
    for status in ("ran", "reused"):
        assert project.run("-j", "2").statuses == {"item": status}
        for name, count in {"rows.txt": 1, "large.txt": 5000, "queued.txt": 100}.items():
            wanted = [f"{n} {line}" for n in range(3) for line in range(count)]
            assert sorted((project.root / name).read_text().splitlines()) == sorted(wanted)
        (project.root / "rows.txt").unlink()


def test_a_writer_thread_of_the_import_is_given_time(project):
    project.pipeline("""
        import atexit, queue, threading

        LINES, OUT = queue.Queue(), open("lines.txt", "w")

        def write():
            while line := LINES.get():
                time.sleep(0.05)
                print(line, file=OUT)

        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        atexit.register(lambda: (LINES.put(None), writer.join()))

        @sw.step
        def train():
            for line in "abc":
                LINES.put(line)
            return 1

        @sw.pipeline
        def main(): train()
    """)
    for _ in range(2):
        project.run()
        assert (project.root / "lines.txt").read_text().split() == list("abc")


def test_a_program_that_is_cut_short_is_not_reused(project):
    project.pipeline("""
        import subprocess

        @sw.step
        def brief():
            packer = subprocess.Popen("sleep .2; cat >a.txt", shell=True, stdin=subprocess.PIPE)
            packer.stdin.write(b"whole")

        @sw.step
        def long(): subprocess.Popen(["sleep", "99"])

        @sw.pipeline
        def main(): brief(), long()
    """)
    assert "it leaves sleep running" in project.run("-j", "2").stderr
    assert (project.root / "a.txt").read_text() == "whole"
    assert project.json("plan", "pipeline.py")["steps"][1]["status"] != "reused"


@pytest.mark.parametrize(
    ("opening", "adding"),
    [
        ("import zipfile; OUT = zipfile.ZipFile('all.bin', 'w')", "OUT.writestr('a', 'b')"),
        pytest.param(
            "import pyarrow.parquet; ROWS = pyarrow.table({'x': [1]}); "
            "OUT = pyarrow.parquet.ParquetWriter('all.bin', ROWS.schema)",
            "OUT.write_table(ROWS)",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["zip", "parquet"],
)
def test_a_step_that_adds_to_an_archive_of_the_import_fails(project, opening, adding):
    project.pipeline(f"""
        {opening}

        @sw.step
        def other(): return 1

        @sw.step
        def add(_): {adding}

        @sw.pipeline
        def main(): add(other())
    """)
    run = project.run(code=1)
    assert run.statuses == {"other": "ran", "add": "failed"}
    assert "steps can't add to all.bin" in run.stderr


@pytest.mark.slow
def test_libraries_pools_end_and_their_writers_are_closed(project):
    project.pipeline("""
        from concurrent.futures import ProcessPoolExecutor

        def save(name):
            time.sleep(0.2)
            Path(name).write_text("whole")

        @sw.step
        def pools():
            import joblib, pandas

            ProcessPoolExecutor(1).submit(save, "pool.txt")
            column = joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in range(4)) * 500
            return pandas.DataFrame(dict.fromkeys("abcd", column))  # encoding it takes a pool

        @sw.step
        def parquet():
            import pyarrow, pyarrow.parquet

            table = pyarrow.table({"x": [7]})
            held = [pyarrow.parquet.ParquetWriter("left.parquet", table.schema)]
            held.append(held)
            held[0].write_table(table)

        @sw.step
        def loader():
            from torch.utils.data import DataLoader

            held = [DataLoader(range(4), batch_size=2, num_workers=1, persistent_workers=True)]
            held.append(held)
            return [int(batch.sum()) for batch in held[0]]

        @sw.step
        def check(frame, _):
            import pandas

            left = pandas.read_parquet("left.parquet").x.tolist()
            return [len(frame), left, Path("pool.txt").read_text()]

        @sw.pipeline
        def main(): return check(pools(), parquet()), loader()
    """)
    assert project.run("-j", "2")["result"] == [[2000, [7], "whole"], [1, 5]]


@pytest.mark.slow
def test_a_shells_background_job_finishes_or_keeps_the_step_from_reuse(project):
    project.pipeline("""
        brief = sw.command("(sleep 0.3; echo whole > {out}/saved) &", name="brief")

        @sw.step
        def endless(): os.system("sleep 99 &")

        @sw.pipeline
        def main(): return brief(), endless()
    """)
    first = project.run()
    assert (first.folder("brief") / "saved").read_text() == "whole\n"
    assert "it leaves sleep running" in first.step("endless")["notes"][0]
    assert project.run().statuses == {"brief": "reused", "endless": "ran"}


@pytest.mark.slow
def test_a_write_through_a_connection_of_the_import_is_never_skipped(project):
    project.pipeline("""
        import sqlite3
        RUNS = sqlite3.connect("runs.db")
        RUNS.execute("create table if not exists runs(x)")

        @sw.step
        def record():
            with RUNS:
                RUNS.execute("insert into runs values (1)")

        @sw.step
        def count(_): return RUNS.execute("select count(*) from runs").fetchone()[0]

        @sw.pipeline
        def main(): return count(record())
    """)
    assert "runs.db, which was opened outside" in project.run().step("record")["notes"][0]
    (project.root / "runs.db").unlink()
    assert project.run().statuses["record"] == "ran"


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs tmpfs")
def test_a_write_through_a_map_is_seen_on_tmpfs(project):
    project.pipeline("""
        import mmap

        @sw.step
        def bump(path):
            with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as rows:
                rows[0] += 1

        @sw.pipeline
        def main(): return bump("rows")
    """)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        shutil.copytree(project.root, folder, dirs_exist_ok=True)
        Path(folder, "rows").write_text("0")
        for _ in range(2):
            project.run(cwd=folder)
        assert Path(folder, "rows").read_text() == "2"


@pytest.mark.slow
def test_a_scripts_log_queue_and_deleted_variable_reach_a_fresh_interpreter(project):
    project.write("settings.py", "import os\nos.environ['MODE'] = 'imported'")
    project.pipeline("""
        import logging.handlers, queue
        import settings
        LOG, LINES = logging.getLogger("train"), queue.Queue()
        class Blocking(logging.handlers.QueueHandler):
            def enqueue(self, record): self.queue.put(record, timeout=5)
        LOG.addHandler(logging.handlers.QueueHandler(LINES))
        LOG.addHandler(Blocking(LINES))
        logging.handlers.QueueListener(LINES, logging.FileHandler("train.txt")).start()

        @sw.step
        def train():
            LOG.warning("mode %s of %s", os.getenv("MODE"), settings.__name__)

        @sw.pipeline
        def main(): return train()

        if __name__ == "__main__":
            del os.environ["MODE"]
            sw.run(main)
    """)
    project.call(sys.executable, "pipeline.py")
    assert (project.root / "train.txt").read_text() == "mode None of settings\n" * 2
