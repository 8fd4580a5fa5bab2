"""A result is filed under the code and data that made it, whatever is on disk by then."""

import os
import py_compile
import sys

import pytest
from support.projects import wait_until
from support.reuse_cases import CONFIGS

PAUSE = """
    def pause():
        executed("paused")
        while os.access("../cache/matplotlib/hold", os.F_OK):
            time.sleep(0.01)
"""


def run_and_meanwhile(project, edit):
    """The steps wait on a file in a library's cache, where looking is no read."""
    hold = project.root.parent / "cache/matplotlib/hold"
    hold.parent.mkdir(parents=True)
    hold.touch()
    process = project.start("run", "pipeline.py")
    try:
        wait_until(lambda: process.poll() is not None or project.executions())
        edit()
    finally:
        hold.unlink()
        try:
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return errors


@pytest.mark.parametrize("config", CONFIGS)
def test_data_that_changes_under_a_step_is_not_filed(project, config):
    project.write("stepwell.yaml", config)
    for name in ("early.txt", "late.txt"):
        project.write(name, "old")
    project.pipeline(f"""{PAUSE}
    @sw.step
    def early():
        text = Path("early.txt").read_text()
        pause()
        return text

    @sw.step
    def late(data, _):
        return Path(data).read_text()

    @sw.step
    def both(data):
        return Path(data).read_text()

    @sw.pipeline
    def main():
        first = early()
        return [first, late(sw.File("late.txt"), both.options(after=[first])(sw.File("early.txt")))]
    """)
    errors = run_and_meanwhile(
        project, lambda: [project.write(name, "new") for name in ("early.txt", "late.txt")]
    )
    assert "early.txt changed while it ran" in errors
    assert project.run()["result"] == ["new", "new"]
    for name in ("early.txt", "late.txt"):
        project.write(name, "old")
    assert project.run()["result"] == ["old", "old"]


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_source_that_is_edited_during_a_run(project, start):
    for name in ("eager", "lazy", "named", "pooled"):
        project.write(f"{name}.py", "def value():\n    return 'old'\n")
    thread = "threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    project.pipeline(f"""{PAUSE}
    import importlib, multiprocessing, threading
    import eager, pooled
    {thread if start == "spawn" else ""}

    @sw.step
    def gate():
        pause()

    @sw.step
    def eagerly():
        return eager.value()

    @sw.step
    def lazily():
        import lazy
        return lazy.value()

    @sw.step
    def by_name(name):
        return importlib.import_module(name).value()

    @sw.step
    def in_pool():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(pooled.value)

    @sw.step
    def bystander():
        return Path("pyproject.toml").read_text()

    @sw.pipeline
    def main():
        after = [gate()]
        bystander.options(after=after)()
        steps = [step.options(after=after)() for step in (eagerly, lazily, in_pool)]
        return [*steps, by_name.options(after=after)("named")]
    """)

    def edit(old, new):
        for name in ("eager", "lazy", "named", "pooled"):
            project.edit(f"{name}.py", old, new)

    run_and_meanwhile(project, lambda: edit("old", "new"))
    edit("new", "old")
    report = project.run()
    assert report["result"] == ["old"] * 4
    if start == "fork" and sys.platform == "linux":
        assert report.statuses["bystander"] == report.statuses["eagerly"] == "reused"
    edit("old", "new")
    assert project.run()["result"] == ["new"] * 4


def test_a_stale_pyc_is_not_run(project):
    helper = project.write("helper.py", "def value(): return 1\n")
    py_compile.compile(str(helper))
    status = helper.stat()
    project.edit("helper.py", "1", "2")
    os.utime(helper, ns=(status.st_atime_ns, status.st_mtime_ns))
    project.pipeline("""
        import helper

        @sw.step
        def value():
            return helper.value()

        @sw.pipeline
        def main():
            return value()

        if __name__ == "__main__":
            print(sw.run(main).result)
    """)
    # Python itself imports a script's modules, so that run has the old code, and files it as such.
    assert project.call(sys.executable, "pipeline.py").stdout == "1\n"
    assert project.run()["result"] == 2


def test_neither_of_two_steps_that_write_one_file_at_once_is_reused(project):
    project.pipeline("""
        @sw.step(ignore=["company"])
        def fit(name, company):
            Path("predictions").write_text(name)
            board = Path(".stepwell/board")  # nothing in the store is a read
            with open(board, "a") as file:
                file.write(name)
            while len(board.read_text()) < company:
                time.sleep(0.01)

        @sw.pipeline
        def main(names: str): return [fit(name, len(names)) for name in names]
    """)
    project.run("-p", "names=ab", "-j", "2")
    for name in "ab":
        (project.root / "predictions").unlink()
        assert project.run("-p", f"names={name}").statuses == {"fit": "ran"}
        assert (project.root / "predictions").read_text() == name
    (project.root / "predictions").unlink()
    assert project.run("-p", "names=a").statuses == {"fit": "reused"}
