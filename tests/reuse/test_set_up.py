"""What a project does to a library before a step runs counts for the steps that it may affect."""

import json
import sys

import pytest

# Its state is in an object, where no comparison of plain data finds it.
LIBRARY = """
    class State: value = None
    _state = State()
    def configure(value):
        _state.value = value
        return _state
    show_value = configure
    def component(function):
        _state.value = function
        return function
    def setting(): return _state.value() if callable(_state.value) else _state.value
    class Model:
        def setting(self): return setting()
"""
PIPELINE = """
import json, kit
{top}

@sw.step
def user(model): return {use}

@sw.step
def other(): return 0

@sw.pipeline
def main(level: int = 5):
    {body}
    return user({argument}), other()

if __name__ == "__main__":
    {guard}
    run = sw.run(main)
    print(json.dumps([run.result[0], [step.status for step in run.steps]]))
"""
WRAPPER = """
def configured(function):
    def wrapper(value): return function(kit.configure(value))
    return wrapper
@configured
def prepare(state): pass
prepare(111)
"""
OVERRIDE = """
class Base:
    def __init__(self): self.prepare()
class Experiment(Base):
    def prepare(self): return kit.configure(111)
EXPERIMENT = Experiment()
"""
WAYS = {
    "a call whose result is kept": {"top": "STATE = kit.configure(111)"},
    "a call that is named like an output": {"top": "kit.show_value(111)"},
    "a decorator": {"top": "@kit.component\ndef value(): return 111"},
    "a wrapper": {"top": WRAPPER},
    "an override": {"top": OVERRIDE},
    "a table": {"top": "def a(n): return kit.configure(n)\nT = {'a': a}\nX = T['a'](111)"},
    "the body": {"body": "kit.configure(111)"},
    "the body's parameter": {"body": "kit.configure(111 + level - 5)"},
    "the body's helper": {"top": "def a(n): kit.configure(n)", "body": "[a][0](111)"},
    "an argument's library": {
        "top": "STATE = kit.configure(111)",
        "use": "model.setting()",
        "argument": "kit.Model()",
    },
}
DEFAULTS = {"top": "", "body": "pass", "guard": "pass", "use": "kit.setting()", "argument": "0"}


@pytest.fixture
def write(project):
    project.env["PYTHONPATH"] = str(project.write("../site-packages/kit.py", LIBRARY).parent)
    return lambda **parts: project.pipeline(PIPELINE.format(**DEFAULTS | parts))


def by_command(project, *flags):
    report = project.run(*flags)
    return [report["result"][0], list(report.statuses.values())]


def by_script(project):
    return json.loads(project.call(sys.executable, "pipeline.py").stdout)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("run", [by_command, pytest.param(by_script, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_set_up_counts_for_the_librarys_users(project, write, way, run):
    write(**WAYS[way])
    assert run(project) == [111, ["ran", "ran"]]
    assert run(project) == [111, ["reused", "reused"]]
    project.edit("pipeline.py", "111", "222")
    assert run(project) == [222, ["ran", "reused"]]


def test_a_parameter_that_goes_into_the_set_up_counts(project, write):
    write(**WAYS["the body's parameter"])
    by_command(project)
    assert by_command(project, "-p", "level=6") == [112, ["ran", "reused"]]
    assert "how the project sets up kit changed" in project.cli("why").stdout


def test_set_up_under_the_main_guard(project, write):
    write(guard="state = kit.configure(111)")
    by_script(project)
    project.edit("pipeline.py", "111", "222")
    assert by_script(project) == [222, ["ran", "reused"]]


def test_a_function_that_never_ran_sets_nothing_up(project, write):
    write(top="def unused(): kit.configure(111)")
    by_command(project)
    project.edit("pipeline.py", "111", "222")
    assert by_command(project) == [None, ["reused", "reused"]]


def test_the_order_of_two_imports_that_set_one_thing(project, write):
    for name in "ab":
        project.write(f"{name}.py", f"import kit\nkit.configure('{name}')")
    write(top="import a, b")
    assert by_command(project)[0] == "b"
    project.edit("pipeline.py", "a, b", "b, a")
    assert by_command(project)[0] == "a"


def test_a_table_of_the_standard_library(project, write):
    top = "import mimetypes\nmimetypes.init()\nmimetypes.types_map.update({'.x': 'a/111'})"
    write(top=top, use="mimetypes.guess_type('f.x')[0]")
    by_command(project)
    project.edit("pipeline.py", "111", "222")
    assert by_command(project)[0] == "a/222"


def test_the_level_of_a_logger_counts_for_code_that_asks(project, write):
    top = "import logging\nlog = logging.getLogger('own')\nlog.setLevel(10)"
    write(top=top, use="log.isEnabledFor(10)")
    by_command(project)
    project.edit("pipeline.py", "setLevel(10)", "setLevel(20)")
    assert by_command(project) == [False, ["ran", "reused"]]


def test_a_class_that_is_found_among_the_subclasses_of_a_known_librarys(project):
    project.pipeline("""
        import click, errors

        @sw.step
        def count(): return len(click.Abort.__subclasses__())

        @sw.pipeline
        def main(): return count()
    """)
    for number, text in enumerate(["", "class One(click.Abort): ..."]):
        project.write("errors.py", f"import click\n{text}")
        assert project.run()["result"] == number
