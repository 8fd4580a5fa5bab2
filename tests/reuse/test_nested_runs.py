"""A step may call `sw.run`, and the reuse rule holds for both runs."""

import sys

import pytest

PIPELINE = """
    import subprocess

    @sw.step
    def read(file):
        executed("read")
        return int(file.read_text())

    @sw.step
    def total(numbers, scale):
        executed("total")
        # Only the kernel's observer sees this read.
        extra = subprocess.run(["cat", "extra.txt"], capture_output=True, check=True).stdout
        Path("total.txt").write_text("written")
        return sum(numbers) * scale + int(extra) + int(os.environ.get("MORE", 0))

    @sw.pipeline
    def inner():
        return total(read.map(sw.files("data/*.txt")), int(Path("scale.txt").read_text()))

    @sw.step
    def outer():
        executed("outer")
        return sw.run(inner, quiet=True).result

    @sw.pipeline
    def main():
        return outer()

    if __name__ == "__main__":
        print(sw.run(main).result)
"""


@pytest.fixture
def project(project):
    for name, text in {"data/a.txt": "1", "extra.txt": "0", "scale.txt": "1"}.items():
        project.write(name, text)
    project.pipeline(PIPELINE)
    return project


def outcome(project, **options):
    return project.run(**options)["result"], set(project.executions())


def test_both_runs_reuse_what_has_not_changed(project):
    report = project.run()
    assert (report["result"], project.executions()) == (1, {"outer": 1, "read": 1, "total": 1})
    assert project.json("show", "latest")["id"] == report["id"]
    assert outcome(project) == (1, set())
    project.edit("pipeline.py", "quiet=True).result", "quiet=True).result + 0")
    assert outcome(project) == (1, {"outer"})
    # The outer step's result now rests on inner steps that were reused.
    project.write("extra.txt", "10")
    assert outcome(project) == (11, {"outer", "total"})
    project.write("data/a.txt", "2")
    assert outcome(project) == (12, {"outer", "read", "total"})


@pytest.mark.slow
def test_any_change_to_the_inner_pipeline_reaches_the_outer_step(project):
    assert outcome(project)[0] == 1
    project.write("data/b.txt", "2")
    assert outcome(project) == (3, {"outer", "read", "total"})
    project.write("scale.txt", "2")
    assert outcome(project) == (6, {"outer", "total"})
    assert outcome(project, env={"MORE": "100"}) == (106, {"outer", "total"})
    project.edit("pipeline.py", "sum(numbers)", "max(numbers)")
    assert outcome(project) == (4, {"outer", "total"})
    (project.root / "total.txt").unlink()
    assert outcome(project) == (4, {"outer"})
    assert (project.root / "total.txt").read_text() == "written"
    assert outcome(project) == (4, set())
    project.edit("pipeline.py", "@sw.step\ndef total", "@sw.step(cache=False)\ndef total")
    for _ in range(2):
        assert outcome(project) == (4, {"outer", "total"})
    assert "is set to run again" in project.run().stderr


@pytest.mark.slow
@pytest.mark.parametrize("way", ["script", "fresh", "job", "fallback"])
def test_it_works_in_every_kind_of_process(project, way):
    if way == "fresh":
        start = "import threading; threading.Thread(target=time.sleep, args=[600], daemon=True)"
        project.edit("pipeline.py", "    return outer()", f"    {start}.start(); return outer()")
    elif way == "job":
        project.write("stepwell.yaml", "compute: {far: {backend: local, env: {FAR: '1'}}}")
        project.edit("pipeline.py", "@sw.step\ndef outer", "@sw.step(tags=['far'])\ndef outer")
    elif way == "fallback":
        project.write("stepwell.yaml", "observe: python")
    for extra in (0, 10):
        project.write("extra.txt", str(extra))
        if way == "script":
            assert project.call(sys.executable, "pipeline.py").stdout == f"{1 + extra}\n"
        else:
            assert project.run()["result"] == 1 + extra
    assert project.executions() == {"outer": 2, "read": 1, "total": 2}


@pytest.mark.slow
def test_threads_of_a_step_each_run_a_pipeline(project):
    project.pipeline("""
        from concurrent.futures import ThreadPoolExecutor

        @sw.step
        def double(n): return 2 * n

        @sw.pipeline
        def inner(n: int): return double(n)

        @sw.step
        def outer():
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(lambda n: sw.run(inner, {"n": n}).result, [1, 2]))

        @sw.pipeline
        def main(): return outer()
    """)
    report = project.run()
    assert report["result"] == [2, 4]
    assert "beside other threads" in report.stderr


@pytest.mark.slow
def test_an_inner_job_sees_what_the_outer_step_has_set(project):
    project.write("stepwell.yaml", "compute: {far: {backend: local, env: {FAR: '1'}}}")
    project.write("config.py", "CFG, NAME, SIZES = {'lr': 0}, None, []")
    project.pipeline("""
        import config

        @sw.step(tags=["far"])
        def train(): return [config.CFG["lr"], config.NAME, config.SIZES, os.environ["FAR"]]

        @sw.pipeline
        def inner(): return train()

        @sw.step
        def trial(lr):
            config.CFG["lr"], config.NAME = lr, ["run", lr]
            return sw.run(inner).result

        @sw.pipeline
        def main():
            config.SIZES.append(8)
            return trial.map([1, 2])
    """)
    assert project.run()["result"] == [[n, ["run", n], [8], "1"] for n in (1, 2)]
