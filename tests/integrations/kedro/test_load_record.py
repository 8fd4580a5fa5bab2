import time

import pytest
from support.kedro_projects import ran

pytestmark = pytest.mark.slow

MARK = "the project is being imported"
CODE = f"""
print({MARK!r})

def nodes():
    return [Node(lambda x: str(x + 1), "params:x", "y", name="add")]
"""
CATALOG = "y: {type: text.TextDataset, filepath: data/%s.txt}"
HOOKS = """
from kedro.framework.hooks import hook_impl

class Hooks:
    @hook_impl
    def after_pipeline_run(self):
        print("the run has ended")

HOOKS = (Hooks(),)
"""


def run(project):
    time.sleep(0.03)  # A file that has only just changed has no record kept for it.
    return project.run()


def test_an_unchanged_project_is_not_imported_until_its_configuration_changes(project):
    project.small(CODE, CATALOG % "y", "{x: 1}")
    assert MARK in run(project).stderr
    (project.root / "data/y.txt").unlink()
    again = run(project)
    assert (ran(again), MARK in again.stderr, project.read("data/y.txt")) == (set(), False, "2")
    project.write("conf/local/parameters.yml", "{x: 5}")
    assert (ran(run(project)), project.read("data/y.txt")) == ({"add"}, "6")
    project.write("conf/base/catalog.yml", CATALOG % "z")
    run(project)
    assert project.read("data/z.txt") == "6"


def test_a_hook_around_the_run_is_called_in_every_run(project):
    project.small(CODE, CATALOG % "y", "{x: 1}", HOOKS)
    run(project)
    again = run(project)
    assert (ran(again), "the run has ended" in again.stderr) == (set(), True)
