import json
import os
from pathlib import Path

from faulty import PIPELINE, expected, flags, stored
from projects import wait_until


def run_ids(project):
    return [run["id"] for run in project.json("runs")]


def test_gc_drops_only_what_it_is_asked_to(project):
    project.pipeline(PIPELINE)
    kept = project.run("--label", "release=1", *flags(seed=1))
    old = project.run(*flags(seed=2))
    newest = project.run(*flags(seed=3))
    orphan = project.write(f".stepwell/_store/objects/ab/{'ab' * 32}", "nobody's")
    before = stored(project, "")

    planned = project.json("gc", "--older-than", "0s", "--keep-label", "release", "--dry-run")
    assert planned["runs"] == [old["id"], newest["id"]]
    assert stored(project, "") == before

    assert project.json("gc", "--older-than", "1d")["objects"] == 1
    assert stored(project, "") == [path for path in before if path != orphan]

    assert project.json("gc", "--max-size", "3500k", "--keep-label", "release=1")["runs"] == [
        old["id"]
    ]
    assert run_ids(project) == [newest["id"], kept["id"]]
    assert not old.folder("source").parent.exists()
    assert sum(path.stat().st_size for path in stored(project, "objects")) < 3500 << 10
    assert project.json("verify")["ok"]
    project.executions()
    assert project.run(*flags(seed=1, extra=5))["result"] == expected(1, 5)
    assert project.executions() == {"merge": 1}


def test_a_kept_run_keeps_the_results_that_it_reused(project):
    project.pipeline(PIPELINE)
    project.run()
    project.run("--label", "keep=yes")
    assert project.json("gc", "--older-than", "0s", "--keep-label", "keep")["results"] == 0
    assert set(project.run().statuses.values()) == {"reused"}
    project.cli("gc", "--older-than", "0s")
    assert (
        stored(project, "objects") == stored(project, "results") == stored(project, "trash") == []
    )


def test_gc_takes_what_only_dropped_results_needed(project):
    project.pipeline("""
        @sw.step
        def make(number):
            path = sw.context().output_dir / "made"
            path.write_text(Path("input").read_text())
            return str(path)

        @sw.pipeline
        def main(number: int): return make.options(name=f"make{number}")(number)
    """)
    paths = []
    for number, text in enumerate(["a", "b", "b"]):
        project.write("input", text)
        flags = ["-p", "number=2", "--label", "keep=1"] if number == 2 else ["-p", "number=1"]
        paths.append(Path(project.run(*flags)["result"]))
        os.utime(paths[-1].parents[2], (0, 0))
    assert stored(project, "variants")
    project.cli("gc", "--older-than", "0s", "--keep-label", "keep")
    assert [path.exists() for path in paths] == [False, False, True]
    assert (len(stored(project, "history")), stored(project, "variants")) == (1, [])


def test_gc_spares_what_a_running_run_needs(project):
    project.pipeline("""
        @sw.step
        def make(number):
            executed("make")
            (sw.context().output_dir / "made").write_text(str(number) * 5000)
            return sw.File(sw.context().output_dir / "made")

        @sw.step(cache=False)
        def hold(number):
            Path("held").touch()
            while number and not os.path.exists("go"):
                time.sleep(0.02)
            return number

        @sw.step
        def use(made, number):
            return len(made.read_text()) + number

        @sw.pipeline
        def main(wait: int = 0):
            return use(make(1), hold(wait))
    """)
    first = project.run()
    (project.root / "held").unlink()
    with project.start("run", "pipeline.py", "-p", "wait=1", "--json") as driver:
        wait_until((project.root / "held").exists)
        report = project.json("gc", "--older-than", "0s")
        project.write("go", "")
        result = json.loads(driver.communicate()[0])
    assert (report["runs"], report["waits_for"]) == ([first["id"]], [result["id"]])
    assert (result["result"], project.executions()) == (5001, {"make": 1})
    project.cli("gc")
    assert project.json("verify")["ok"] and stored(project, "trash") == []


def test_gc_removes_the_runs_of_doctor(project):
    project.cli("doctor")
    probes = project.root / ".stepwell/_store/doctor"
    assert list(probes.rglob("step.json"))
    assert project.json("gc")["leftovers"] == 1
    left = {path.name for path in probes.rglob("*") if path.is_file() and "local" not in path.parts}
    assert left == {".gitignore", "format.json"}
