"""What counts only for some steps, for some items, and what reasons say of it."""

import pytest

SET_UP = """
import random
{top}

@sw.step
def user(): {use}

@sw.step
def other(): return 0

@sw.pipeline
def main(): return user(), other()
"""
HELPER = """
def prepare(seed):
    random.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed)
prepare(11)
"""
STYLES = {
    "a seed": ("random.seed(11)", "return random.random()"),
    "a seed in a helper": (HELPER, "return random.random()"),
    "a seed whose generator is put back": (
        "random.seed(11)",
        "state = random.getstate(); return random.random(), random.setstate(state)",
    ),
    "a seed behind an opaque value": (
        "random.seed(11)\nROWS = (each for each in random.sample(range(999), 3))",
        "return list(ROWS)",
    ),
    "a plot's style": (
        "import matplotlib\nmatplotlib.rcParams['font.size'] = 11",
        "import matplotlib.text; return matplotlib.text.Text().get_fontsize()",
    ),
    "a table's display of one column": (
        "import pandas as pd\npd.options.display.max_colwidth = 11",
        "return str(pd.Series(['x' * 30]))",
    ),
    "a table's display": (
        "import pandas as pd\npd.set_option('display.max_colwidth', 11)",
        "return repr(pd.Series(['x' * 30]))",
    ),
}


@pytest.mark.parametrize(
    "style", [pytest.param(e, marks=[pytest.mark.slow] * ("'" in e)) for e in STYLES]
)
def test_a_seed_or_a_style_counts_for_the_steps_that_meet_it(project, style):
    top, use = STYLES[style]
    project.pipeline(SET_UP.format(top=top, use=use))
    first = project.run()
    project.edit("pipeline.py", "11", "22")
    second = project.run()
    assert second.statuses == {"user": "ran", "other": "reused"}
    assert first["result"] != second["result"]


def test_editing_one_model_runs_only_its_item_of_a_sweep(project):
    project.pipeline("""
        def a(): return len("a")
        def b(): return len("b") + 10
        def c(): return len("c")

        @sw.step
        def train(kind): return {"a": a, "b": b, "c": c}[kind]()

        @sw.pipeline
        def main(): return train.map(["a", "b", "c"])
    """)
    project.run()
    for number in range(1, 6):  # The other items' results keep up with any number of edits.
        project.edit("pipeline.py", f"+ {9 + number}", f"+ {10 + number}")
        report = project.run()
        assert report["result"] == [1, 11 + number, 1]
        assert report.step("train")["items"] == {"ran": 1, "reused": 2, "failed": 0}


def test_calls_that_differ_only_in_an_unread_entry_are_results_of_their_own(project):
    project.pipeline("""
        @sw.step
        def draw(config): return os.urandom(config["size"]).hex()

        @sw.pipeline
        def main(first: int = 0): return [draw({"size": 8, "trial": first + n}) for n in range(3)]
    """)
    drawn = project.run()["result"]
    assert len(set(drawn)) == 3 and project.run("-p", "first=10")["result"] == drawn


@pytest.mark.parametrize("letters", ["set('abcdefgh')", "{*'abcdefgh'}"])
def test_a_list_of_a_set_has_one_order(project, letters):
    project.env.pop("PYTHONHASHSEED", None)
    top, use = f"LETTERS = {letters}\nCOLUMNS = list(LETTERS)", "return COLUMNS"
    project.pipeline(SET_UP.format(top=top, use=use))
    assert [project.run().statuses["user"] for _ in range(2)] == ["ran", "reused"]


def test_reasons_name_the_entry_and_both_values_and_nothing_that_was_unused(project):
    project.write("params.json", '{"train": {"epochs": 11, "other": 11}}')
    project.pipeline("""
        import json
        RATE, CONFIG = 0.11, {"optimizer": "adam11", "unread": 11}
        def unused(): return len("11")

        @sw.step
        def train(options):
            epochs = json.load(open("params.json"))["train"]["epochs"]
            return RATE, CONFIG["optimizer"], options["size"], epochs, options.get("x") and unused()

        @sw.pipeline
        def main(): return train({"size": 11, "unread": 11})
    """)
    project.run()
    for name in ("pipeline.py", "params.json"):
        project.write(name, (project.root / name).read_text().replace("11", "22"))
    assert {each["message"] for each in project.run().step("train")["reasons"]} == {
        "the global pipeline.RATE changed from 0.11 to 0.22",
        """the global pipeline.CONFIG changed: ['optimizer'] from "adam11" to "adam22\"""",
        "the argument options changed: ['size'] from 11 to 22",
        "the file params.json changed: ['train']['epochs'] from 11 to 22",
    }


def test_what_reasons_remember_of_values_has_no_secret(project):
    secrets = ["Zq81LmNvA7x3Pq", "Hj72kLq0WmZ4", "swordfish", "Tk93jfLq02ZxPw", "918273645546"]
    text = '{{"a": ["{}"], "b": {{"c": "{}"}}, "auth": ["bob", "{}"], "{}": 1}}'.format(*secrets)
    project.write("params.json", text)
    project.write(".gitignore", "params.json")
    project.pipeline("""
        import json
        PARAMS, ACCOUNT = json.load(open("params.json")), int(os.environ["ACCOUNT"])

        @sw.step
        def work(): return len(PARAMS), len(json.load(open("params.json"))), ACCOUNT > 0

        @sw.pipeline
        def main(): return work()
    """)
    project.run(env={"ACCOUNT": secrets[-1]})
    stored = b"".join(
        e.read_bytes() for e in (project.root / ".stepwell").rglob("*") if e.is_file()
    )
    assert b"outline" in stored and [each for each in secrets if each.encode() in stored] == []


def test_a_reason_names_no_entry_of_a_global_that_the_step_skips(project):
    project.pipeline("""
        PARAMS = {"rate": 11, "title": "a"}

        @sw.step
        def train():
            Path(path := f"model-{PARAMS['rate']}").write_text("")
            return os.path.abspath(path)

        @sw.step
        def report(model): return PARAMS["title"]

        @sw.pipeline
        def main(): return report(train())
    """)
    project.run()
    project.edit("pipeline.py", "11", "22")
    assert [each["message"] for each in project.run().step("report")["reasons"]] == [
        'the argument model changed from "./model-11" to "./model-22"'
    ]
