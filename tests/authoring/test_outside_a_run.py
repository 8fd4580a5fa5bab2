"""Steps and pipelines as ordinary functions, the way a unit test calls them."""

import inspect

import numpy as np
import pytest

import stepwell as sw
from stepwell.authoring.context import TaskScope, enter_task


@sw.step(retries=2)
def invert(number: int, scale: int = 12) -> int:
    """Divides."""
    if number < 0:
        raise sw.Skip("negative")
    sw.log_metric("number", number)
    return scale // number


class Recording(TaskScope):
    def __init__(self):
        super().__init__()
        self.points = []

    def log(self, name, value, position):
        self.points.append((value, position))


@pytest.fixture
def task():
    enter_task(scope := Recording())
    yield scope
    enter_task(None)


def test_a_step_looks_and_works_like_its_function():
    assert invert(4) == 3
    assert (invert.__name__, invert.__doc__) == ("invert", "Divides.")
    assert str(inspect.signature(invert)) == "(number: int, scale: int = 12) -> int"


def test_each_call_has_its_own_context():
    @sw.step
    def write():
        context = sw.context()
        (context.output_dir / "new").touch(exist_ok=False)
        return context.step_name, context.attempt, dict(context.labels)

    assert write() == write() == ("write", 1, {})


def test_a_map_runs_in_place():
    results = invert.options(allow_failures=1).map([2, 0, -1, 3], scale=6)
    assert (results, results.pairs(), results.failed) == ([3, 2], [(2, 3), (3, 2)], [0])
    with pytest.raises(ZeroDivisionError):
        invert.map([0])


def test_a_pipeline_runs_its_exit_steps_last():
    seen = []

    @sw.pipeline
    def main(number):
        sw.on_exit(sw.step(seen.append), "exit")
        seen.append(invert(number))

    main(1)
    with pytest.raises(ZeroDivisionError):
        main(0)
    assert seen == [12, "exit", "exit"]


def test_files_and_commands_work_in_place(tmp_path):
    (tmp_path / "b.txt").write_text("\ufeffb")
    (tmp_path / "a.csv").write_text("a")
    (file,) = sw.files(tmp_path, exclude="*.csv")
    assert (file.name, file.read_text()) == ("b.txt", "b")
    folder = sw.command("cp {file} {out}")(file)
    assert [path.name for path in folder.iterdir()] == ["b.txt"]


def test_metrics_take_single_values_and_series(task):
    sw.log_metric("m", np.float32(0.5), step=np.int64(3))
    sw.log_metric("m", [1, True])
    sw.log_metric("m", np.array([2.0, 3.0]))
    assert repr(task.points) == "[(0.5, 3), (1, None), (True, None), (2.0, None), (3.0, None)]"
    with pytest.raises(sw.UsageError, match="must be one number, not this ndarray"):
        sw.log_metric("m", np.eye(2))


def test_whole_resources_are_ints(task):
    task.resources = {"cpus": 4.0, "GPU": 0.5}
    assert repr(sw.context().resources) == "{'cpus': 4, 'GPU': 0.5}"


def test_a_missing_label_or_metric_says_what_there_is(task):
    task.labels, task.metrics = {"build": "1"}, {"train": {"mse": 1}}
    context = sw.context()
    assert context.labels.get("other") is None
    with pytest.raises(KeyError, match="--label built=VALUE"):
        context.labels["built"]
    with pytest.raises(KeyError, match="Did you mean 'train'"):
        context.metrics["trian"]
    with pytest.raises(KeyError, match="The metrics of 'train' are: mse"):
        context.metrics["train"]["r2"]
