"""Fanning out over lists and files."""

import pytest

FILES = """
    @sw.step
    def score(file: sw.File):
        executed(file.name)
        return int(file.read_text())

    @sw.step
    def merge(scores):
        executed("merge")
        return scores

    @sw.pipeline
    def main(): return merge(score.map(sw.files("data/*.txt")))
"""


@pytest.mark.slow
def test_adding_changing_and_deleting_one_of_a_thousand_files_runs_two_tasks(project):
    for number in range(1000):
        project.write(f"data/{number:04}.txt", str(number))
    project.pipeline(FILES)
    assert project.run()["result"] == list(range(1000))
    assert len(project.executions()) == 1001
    project.write("data/0000-new.txt", "-1")
    project.write("data/0500.txt", "-2")
    (project.root / "data/0999.txt").unlink()
    run = project.run()
    assert project.executions() == {"0000-new.txt": 1, "0500.txt": 1, "merge": 1}
    assert run.step("score")["items"] == {"ran": 2, "reused": 998, "failed": 0}
    assert run["result"] == [-1, *range(500), -2, *range(501, 999)]


def test_no_match_warns_with_the_prefix_and_the_empty_map_finishes(project):
    project.write("data/other.csv", "")
    project.pipeline(FILES)
    run = project.run()
    assert run["result"] == []
    assert run.step("score")["items"] == {"ran": 0, "reused": 0, "failed": 0}
    assert "no match under the prefix 'data/'" in run.stderr


def test_items_keep_their_order_and_are_retried_by_themselves(project):
    project.pipeline("""
        @sw.step(retries=1)
        def work(n, factor):
            executed(n)
            assert n != 1 or sw.context().attempt == 2
            if n == 2:
                raise sw.Skip("not this one")
            sw.log_metric("n", n)
            return n * factor
        @sw.step
        def metrics(_): return sw.context().metrics["work"]["n"]

        @sw.pipeline
        def main():
            results = work.map([1, 4, 2, 0], factor=10)
            return [results, results.pairs(), results[0], metrics(results)]
    """)
    run = project.run("-j", "2")
    assert run["result"] == [[10, 40, 0], [[1, 10], [4, 40], [0, 0]], 10, [1, 4, 0]]
    assert project.executions() == {"0": 1, "1": 2, "2": 1, "4": 1}
    project.edit("pipeline.py", "[1, 4, 2, 0]", "[0, 4, 5]")
    assert project.run()["result"][0] == [0, 40, 50]
    assert project.executions() == {"5": 1}


def test_allowed_failures_let_the_merge_go_on(project):
    project.pipeline("""
        @sw.step
        def invert(n):
            executed(n)
            if n == 5:
                os._exit(9)
            return 12 // n
        @sw.step
        def merge(*views): return views

        @sw.pipeline
        def main(allowed: int | float):
            results = invert.options(allow_failures=allowed).map([1, 0, 2, 5, 3])
            return merge(results, results.pairs(), results.failed)
    """)
    for allowed in ("1", "0.39"):
        run = project.run("-p", f"allowed={allowed}", code=1)
        assert run.statuses == {"invert": "failed", "merge": "blocked"}
        assert "[1] 0: ZeroDivisionError" in run.stderr
    for allowed in ("2", "0.4"):
        project.executions()
        run = project.run("-p", f"allowed={allowed}")
        assert run["result"] == [[12, 6, 4], [[1, 12], [2, 6], [3, 4]], [0, 5]]
        assert run.step("invert")["items"]["failed"] == 2
    assert project.executions() == {"0": 1, "5": 1}


def test_max_parallel_holds(project):
    project.pipeline("""
        @sw.step(timeout="60s")
        def meet(n):
            executed("+")
            while open("executions.log").read().count("+") < 2:
                time.sleep(0.01)
            time.sleep(0.05)
            executed("-")

        @sw.pipeline
        def main(): meet.options(max_parallel=2).map(range(6))
    """)
    project.run("-j", "5")
    assert project.most_at_once() == 2


def test_short_items_share_processes_and_long_ones_do_not(project):
    project.pipeline("""
        @sw.step
        def work(n, seconds):
            executed("work")
            time.sleep(seconds)
            return os.getpid()

        @sw.pipeline
        def main(): return work.map(range(400), seconds=0), work.map(range(4), seconds=0.6)
    """)
    short, long = project.run("-j", "2")["result"]
    assert len(set(short)) < 100
    assert len(set(long)) == 4


@pytest.mark.parametrize(
    "count", [2_500, pytest.param(100_000, marks=[pytest.mark.slow, pytest.mark.long])]
)
def test_a_merge_takes_any_number_of_items(project, count):
    project.pipeline("""
        @sw.step
        def work(n): return n, b"x"
        @sw.step
        def merge(results): return [all(n == i for i, (n, _) in enumerate(results)), len(results)]

        @sw.pipeline
        def main(count: int): return merge(work.map(range(count)))
    """)
    run = project.run("-p", f"count={count}")
    assert run["result"] == [True, count]
    assert sum(path.stat().st_size for path in run.folder("work").iterdir()) < 10_000


def test_a_map_follows_a_map_or_lists_an_earlier_steps_folder(project):
    project.pipeline("""
        @sw.step
        def shard(texts) -> sw.Dir:
            out = sw.context().output_dir
            (out / "notes.md").touch()
            for number, text in enumerate(texts):
                (out / f"{number}.txt").write_text(text)
            return sw.Dir(out)
        @sw.step
        def shout(file):
            executed("shout")
            loud = sw.context().output_dir / file.name
            loud.write_text(file.read_text().upper())
            return sw.File(loud)
        @sw.step
        def read(file): return file.read_text()

        @sw.pipeline
        def main(texts: list[str]):
            return read.map(shout.map(sw.files(shard(texts), include="*.txt")))
    """)
    assert project.run("-p", "texts=a,b")["result"] == ["A", "B"]
    project.executions()
    run = project.run("-p", "texts=a,c,d")
    assert run["result"] == ["A", "C", "D"]
    assert project.executions() == {"shout": 2}
    assert (run.folder("shout") / "items/0/0.txt").read_text() == "A"


def test_a_listing_waits_for_what_its_step_waits_for(project):
    project.pipeline("""
        @sw.step
        def prepare(name):
            time.sleep(0.1)
            os.makedirs("made", exist_ok=True)
            Path("made", name).touch()
        @sw.step
        def name(file): return file.name

        @sw.pipeline
        def main(file: str): return name.options(after=[prepare(file)]).map(sw.files("made"))
    """)
    assert project.run("-p", "file=a")["result"] == ["a"]
    assert project.run("-p", "file=b")["result"] == ["a", "b"]


def test_items_share_the_copies_of_a_folder_and_see_no_edit_of_each_other(project):
    project.pipeline("""
        @sw.step
        def make():
            (sw.context().output_dir / "a").write_text("first")
            return sw.Dir(sw.context().output_dir)

        @sw.step
        def read(n, folder):
            executed(os.fspath(folder))
            text = (folder / "a").read_text()
            Path(folder / "a" if n == 3 else f"out-{n}").write_text("edited")
            return text

        @sw.pipeline
        def main(): return read.map(range(8), folder=make())
    """)
    assert project.run("-j", "1")["result"] == ["first"] * 8
    assert len(project.executions()) <= 3
