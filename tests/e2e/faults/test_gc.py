import json
import os
import shutil
from pathlib import Path

from support.faulty import PIPELINE, contents, disk_use, expected, flags, processes_in, stored
from support.projects import wait_until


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
    assert stored(project, "variants")
    project.cli("gc", "--older-than", "0s", "--keep-label", "keep")
    assert not paths[0].exists()
    assert Path(project.cli("get").stdout.removesuffix("\n")).read_text() == "b"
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


UNFINISHED = """
    @sw.step
    def train(seed, killed):
        (sw.context().checkpoint_dir / "last.pt").write_bytes(os.urandom(2 << 20))
        (sw.context().output_dir / "best.pt").write_bytes(os.urandom(2 << 20))
        if killed:
            Path("saved").touch()
            time.sleep(600)
        raise ValueError

    @sw.pipeline
    def main(seed: int, killed: bool = False): train(seed, killed)
"""


def test_a_size_counts_checkpoints_and_what_a_killed_run_left(project):
    project.pipeline(UNFINISHED)
    store = project.root / ".stepwell"
    project.run(*flags(seed=1), code=1)
    project.run("--label", "keep=1", *flags(seed=2), code=1)
    with project.start("run", "pipeline.py", *flags(seed=3, killed="true")) as driver:
        wait_until((project.root / "saved").exists)
        busy = project.json("gc", "--max-size", "1MB", "--dry-run")
        driver.kill()
    wait_until(lambda: not processes_in(project.root))
    assert "going on" in busy["kept"][0]["reason"]
    project.cli("gc")
    assert len(list(store.rglob("last.pt"))) == 3 and list(store.rglob("best.pt"))

    asked = "gc", "--max-size", "1MB", "--keep-label", "keep"
    planned, done = project.json(*asked, "--dry-run"), project.json(*asked)
    assert (len(done["runs"]), done["checkpoints"]) == (2, 2)
    assert abs(planned["size"] - done["size"]) < 50_000
    assert abs(disk_use(store) - done["size"]) < 300_000  # the folders in _store don't count
    assert "--keep-label spares" in project.cli(*asked).stdout
    assert project.json("gc", "--max-size", "1MB")["kept"] == []
    assert disk_use(store) < 1_000_000


def test_a_checkpoint_stays_while_a_kept_run_has_gone_on_from_it(project):
    project.pipeline(UNFINISHED)
    first = project.run(*flags(seed=1), code=1)
    project.run("--label", "keep=1", *flags(seed=1), code=1)
    report = project.json("gc", "--older-than", "0s", "--keep-label", "keep")
    assert (report["runs"], report["checkpoints"]) == ([first["id"]], 0)
    assert len(list(project.root.glob(f".stepwell/**/{first['id']}/**/last.pt"))) == 1
    assert project.json("gc", "--older-than", "0s")["checkpoints"] == 1
    assert stored(project, "checkpoints") == stored(project, "local/checkpoints") == []


def test_gc_follows_no_link_out_of_the_store(project):
    project.pipeline(PIPELINE)
    store, mine = project.root / ".stepwell", project.root / "mine"
    first, second = project.run(), project.run()
    mine.mkdir()
    project.write(".stepwell/_store/local/outputs/old/file", "")
    os.utime(store / "_store/local/outputs/old", (0, 0))
    moved = [first.folder("source"), second.folder("source").parent]
    moved += [store / "_store" / name for name in ("objects", "history", "local/outputs")]
    for number, folder in enumerate(moved):
        folder.symlink_to(folder.rename(mine / str(number)))
    before = contents(mine)
    report = project.json("gc", "--older-than", "0s")
    assert len(report["runs"]) == 2 and str(store / "_store/objects") in report["linked"]
    assert contents(mine) == before


def test_a_size_counts_a_buckets_checkpoints(bucket, project):
    project.env |= bucket.env | {"STEPWELL_STORE": bucket.url}
    project.pipeline(UNFINISHED)
    project.run(*flags(seed=1), code=1)
    assert project.json("gc", "--max-size", "1GB")["size"] > 6 << 20
    report = project.json("gc", "--max-size", "1MB")
    assert (report["checkpoints"], report["kept"]) == (1, []) and report["size"] < 10_000


def test_a_kept_run_keeps_what_its_failed_items_wrote(project):
    project.pipeline("""
        @sw.step
        def fold(number):
            (sw.context().output_dir / "model.txt").write_text(f"fold {number}")
            assert number

        @sw.pipeline
        def main(): fold.options(allow_failures=1).map([0, 1])
    """)
    project.run()
    project.cli("gc")
    assert project.cli("get", "fold", "items/0/model.txt").stdout == "fold 0"


def test_a_size_counts_items_folders_and_goes_by_no_link_from_outside(project):
    project.pipeline("""
        @sw.step
        def train(seed):
            (sw.context().output_dir / "model.bin").write_bytes(bytes([seed]) * 1_000_000)

        @sw.step
        def report(number): print(number)

        @sw.pipeline
        def main(seed: int): train(seed), report.map(range(50))
    """)
    store = project.root / ".stepwell"
    ids = [project.run(*flags(seed=seed))["id"] for seed in (1, 1, 2)]
    shutil.copytree(store / "runs", project.root / "backup", copy_function=os.link)
    size = project.json("gc", "--max-size", "1GB")["size"]
    fixed = sum(path.stat().st_blocks * 512 for path in store.glob("_store/**/"))
    assert abs(disk_use(store) - fixed - size) < 100_000
    report = project.json("gc", "--max-size", f"{size - 3_000_000}B")
    assert (report["runs"], report["kept"]) == (ids[:2], [])
    assert len(stored(project, "copies")) == 1
