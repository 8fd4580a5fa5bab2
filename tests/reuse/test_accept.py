"""The user has the last word, through `stepwell accept` and `untracked`."""

import pytest

PIPELINE = """
RATE = 1
LIMIT = int(open("limit.txt").read())

def scale(x):
    return x * RATE

@sw.step
def train(n):
    executed("train")
    return scale(n) + int(open("data.txt").read()) + LIMIT

@sw.step
def report(score):
    executed("report")
    return scale(score)

@sw.pipeline
def main(n: int = 1):
    return report(train(n))
"""


@pytest.fixture
def trained(project):
    project.write("limit.txt", "0")
    project.write("data.txt", "0")
    project.pipeline(PIPELINE)
    project.run()
    project.executions()
    project.edit("pipeline.py", "x * RATE", "RATE * x")
    return project


def test_it_keeps_results_shows_the_changes_and_is_recorded(trained):
    trained.edit("pipeline.py", "RATE = 1", "RATE = 2")
    shown = trained.cli("accept", "pipeline.py", "train", "report").stdout
    assert "train: kept 1 result, though" in shown and "+    return RATE * x" in shown
    assert "the global pipeline.RATE changed from 1 to 2" in shown
    assert (trained.run()["result"], trained.executions()) == (1, {})
    assert "`stepwell accept` has kept earlier work" in trained.cli("why", "train").stdout
    assert trained.json("accept", "pipeline.py", "train")["steps"][0]["results"] == 0

    trained.edit("pipeline.py", "RATE = 2", "RATE = 3")
    assert trained.run()["result"] == 9


def test_only_the_named_steps_are_kept(trained):
    trained.cli("accept", "pipeline.py", "train")
    assert trained.run().statuses == {"train": "reused", "report": "ran"}


@pytest.mark.parametrize(
    ("file", "words", "cause"),
    [
        ("data.txt", ["train"], "the file data.txt changed"),
        ("limit.txt", ["train"], "LIMIT changed from 0 to 5, and data may have gone into that"),
        ("other.txt", ["train", "-p", "n=2"], "the argument n changed from 1 to 2"),
        ("other.txt", ["report"], "it depends on train"),
        ("other.txt", ["trian"], "'trian' isn't a step"),
    ],
)
@pytest.mark.slow
def test_it_refuses_anything_but_code(trained, file, words, cause):
    trained.write(file, "5")
    assert cause in trained.cli("accept", "pipeline.py", *words, code=2).stderr
    assert trained.run().statuses["train"] == "ran"


def test_a_library_for_the_items_of_a_map(project):
    project.write("../site-packages/kit.py", "VALUE = 1")
    project.env["PYTHONPATH"] = str(project.root.parent / "site-packages")
    project.pipeline("""
        import kit

        @sw.step
        def work(n): return kit.VALUE

        @sw.pipeline
        def main(): return work.map([1, 2])
    """)
    project.run()
    project.write("../site-packages/kit.py", "VALUE = 22")
    [step] = project.json("accept", "pipeline.py", "work")["steps"]
    assert (step["results"], [each["kind"] for each in step["reasons"]]) == (2, ["library"])
    assert project.run()["result"] == [1, 1]


def test_a_checkpoint_goes_on_across_the_fix_of_a_bug(project):
    project.pipeline("""
        @sw.step
        def train():
            saved = sw.context().checkpoint_dir / "epoch"
            if not saved.exists():
                executed("from the start")
                saved.write_text("1")
            return 1 / 0

        @sw.pipeline
        def main(): return train()
    """)
    project.run(code=1)
    project.edit("pipeline.py", "1 / 0", "1 / 1")
    assert "kept 1 checkpoint" in project.cli("accept", "pipeline.py", "train").stdout
    assert "stepwell accept" in project.run().step("train")["notes"][0]
    assert project.executions() == {"from the start": 1}


NUMBERED = """
@sw.step({options})
def train():
    os.makedirs("logs", exist_ok=True)
    Path("logs", f"{{len(os.listdir('logs'))}}.txt").write_text("done")
    return [name for name in os.listdir() if name.endswith(".txt")]

@sw.pipeline
def main(): return train()
"""


@pytest.mark.parametrize(
    ("options", "config"), [('untracked=["logs/**"]', ""), ("", "untracked: [logs]")]
)
def test_untracked_paths_are_no_reads(project, options, config):
    project.write("stepwell.yaml", config)
    project.pipeline(NUMBERED.format(options=options))
    project.run()
    project.write("logs/other.txt", "")
    assert project.run().statuses == {"train": "reused"}
    project.write("data.txt", "")
    assert project.run()["result"] == ["data.txt"]

    project.write("stepwell.yaml", "")
    project.pipeline(NUMBERED.format(options=""))
    assert project.run().statuses == {"train": "ran"}


def test_a_step_that_outdates_itself_is_told_the_remedy(project):
    project.write("logs/0.txt", "")
    project.pipeline(NUMBERED.format(options=""))
    project.run()
    assert 'untracked=["logs"]' in project.run().step("train")["notes"][0]


def test_a_result_that_is_not_kept_is_explained_in_the_next_run(project):
    project.write("count.txt", "1")
    project.pipeline("""
        @sw.step
        def count(): Path("count.txt").write_text(Path("count.txt").read_text() + "1")

        @sw.pipeline
        def main(): return count()
    """)
    project.run()
    assert project.run().reasons("count") == [("unkept", "count.txt")]
