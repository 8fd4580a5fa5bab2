"""`sw.run` keeps the rule, though the project was imported before Stepwell could watch."""

import json
import sys

import pytest

SCRIPT = """
    import dataclasses, json
    import helpers
    SETTINGS = json.load(open("settings.json"))

    @dataclasses.dataclass
    class Model:
        weight: int

    @sw.step
    def train():
        executed("train")
        return Model(helpers.scale(SETTINGS["x"]))

    @sw.step
    def score(model):
        executed("score")
        return model.weight + int(os.environ["BIAS"])

    @sw.pipeline
    def main():
        return score(train())

    if __name__ == "__main__":
        results = [sw.run(main).result]
        if sys.argv[1:]:
            SETTINGS["x"] = 10
            results.append(sw.run(main).result)
            helpers.scale = lambda x: -x
            results.append(sw.run(main).result)
        print(json.dumps(results))
"""


@pytest.mark.slow
def test_a_date_factory_that_was_bound_before_the_run(project):
    project.pipeline("""
        import datetime, pydantic

        class Record(pydantic.BaseModel):
            at: datetime.datetime = pydantic.Field(default_factory=datetime.datetime.now)

        @sw.step
        def stamp():
            return Record().at.isoformat()

        if __name__ == "__main__":
            main = sw.pipeline(lambda: stamp())
            print(sw.run(main).result == sw.run(main).result)
    """)
    assert project.call(sys.executable, "pipeline.py").stdout == "False\n"


def test_a_script_shares_results_with_the_command_and_sees_changes_between_its_runs(project):
    project.env |= {"BIAS": "0", "PYTHONDONTWRITEBYTECODE": "1"}
    project.write("helpers.py", "def scale(x): return x * 2")
    project.write("settings.json", '{"x": 1}')
    project.pipeline(SCRIPT)

    def script(*words, **options):
        return json.loads(project.call(sys.executable, "pipeline.py", *words, **options).stdout)

    assert script() == [2]
    assert project.executions() == {"train": 1, "score": 1}
    assert project.run()["result"] == 2
    assert project.executions() == {}
    assert script(env={"BIAS": "1"}) == [3]
    assert project.executions() == {"score": 1}
    project.edit("helpers.py", "2", "3")
    assert script("changing") == [3, 30, -10]
    assert project.run()["result"] == 3
    assert project.executions() == {"train": 3, "score": 3}


def test_a_script_imports_a_cache_that_passes_for_the_function_inside_it(project):
    helpers = """
        import functools

        def cached(function):
            return functools.wraps(function)(functools.cache(lambda: function() + 1))

        @cached
        def size():
            return 1
    """
    project.write("helpers.py", helpers)
    project.pipeline("""
        import helpers

        @sw.step
        def measure():
            return helpers.size()

        print(sw.run(sw.pipeline(lambda: measure())).result)
    """)
    assert project.call(sys.executable, "pipeline.py").stdout == "2\n"
    project.edit("helpers.py", "+ 1", "+ 20")
    assert project.call(sys.executable, "pipeline.py").stdout == "21\n"
