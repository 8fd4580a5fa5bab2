"""A file's place counts once a step has its path, and plain paths work in the next step."""

import shutil
from pathlib import Path

import pytest

AWAY = """
    from stepwell.backends.local.process import ProcessBackend

    class Away(ProcessBackend):
        in_place = False
"""
LABELS = """
    @sw.step
    def by_text(image):
        return Path(str(image)).parent.name

    @sw.step
    def by_handle(image):
        with image.open("rb") as handle:
            return handle.name.split(os.sep)[-2]

    @sw.step
    def content(image):
        with image.open(encoding="utf-8") as handle:
            return handle.read() + image.read_text() + image.name

    @sw.step
    def hand_on(image):
        return image

    @sw.step
    def sort():
        folder = sw.context().output_dir / "birds"
        folder.mkdir()
        (folder / "2.txt").write_text("b")
        return sw.Dir(folder.parent), sw.File(folder / "2.txt")

    @sw.pipeline
    def main():
        images, made = sw.files("img/*/*.txt"), sort()
        stored = by_text.options(name="stored")
        return [
            by_text.map(images), by_handle.map(images), content.map(images),
            stored.map(hand_on.map(images)), stored.map(sw.files(made[0])), stored(made[1]),
        ]
"""


def test_a_place_counts_only_for_the_steps_that_took_the_path(project):
    def expected(label):
        return [[label], [label], ["aa1.txt"], [label], ["birds"], "birds"]

    project.write("img/cats/1.txt", "a")
    project.pipeline(LABELS)
    assert project.run()["result"] == expected("cats")
    project.root = Path(shutil.move(project.root, project.root.with_name("moved")))
    assert set(project.run().statuses.values()) == {"reused"}
    (project.root / "img/cats").rename(project.root / "img/dogs")
    relabelled = project.run()
    assert relabelled["result"] == expected("dogs")
    assert relabelled.statuses["content"] == "reused"
    assert relabelled.reasons("by_text") == [("url", "image")]


RETURNED = """
    from dataclasses import dataclass

    @dataclass
    class Sample:
        image: Path
        label: str

    @sw.step
    def make():
        out = sw.context().output_dir
        for number in range(20):
            (out / f"{number}.txt").write_text(f"text {number}")
        sample = Sample(out / "0.txt", str(out / "1.txt"))
        return {"dir": sw.Dir(out), "top": str(out), "one": sample}

    @sw.step
    def listed(folder):
        executed("listed")
        return sorted(folder.iterdir())[:2]

    @sw.step
    def same(path):
        return path

    @sw.step
    def read(path, folder, salt):
        return [path.read_text(), str(path.relative_to(folder.path))]

    @sw.step
    def parent(file):
        executed("parent")
        return file.path.parent.name

    @sw.step
    def add(top):
        Path(top, "added.txt").write_text("added")
        return f"{top}/added.txt"

    @sw.step
    def look(sample, added, salt):
        return [Path(each).read_text() for each in (sample.image, sample.label, added)]

    @sw.pipeline(dynamic=True)
    def inner(paths, folder, salt):
        (folder / "1.txt").read_text()
        return [read(paths[0], folder, salt), parent(sw.File(paths[1]))]

    @sw.pipeline
    def main(salt: int = 0):
        made, own = make(), sw.Dir("data")
        paths = listed(made["dir"])
        return {
            "stored": read.map(same.map(paths), folder=made["dir"], salt=salt),
            "own": read.map(listed(own), folder=own, salt=salt),
            "dynamic": inner(paths, made["dir"], salt),
            "output": look(made["one"], add(made["top"]), salt),
            "paths": [made["top"], paths[1]],
        }
"""


@pytest.mark.parametrize("compute", ["{}", pytest.param("{env: {A: b}}", marks=pytest.mark.slow)])
def test_plain_paths_lead_to_their_data_wherever_they_are_used(project, compute):
    def check(report):
        top, second = map(Path, report["result"].pop("paths"))
        assert (top / "7.txt").read_text() == "text 7" and second.read_text() == "text 1"
        assert not (top / "added.txt").exists()
        assert report["result"] == {
            "stored": [["text 0", "0.txt"], ["text 1", "1.txt"]],
            "own": [["mine", "a.txt"]],
            "dynamic": [["text 0", "0.txt"], "out"],
            "output": ["text 0", "text 1", "added"],
        }

    project.write("stepwell.yaml", f"compute: {{__default__: {compute}}}")
    project.write("data/a.txt", "mine")
    project.pipeline(RETURNED)
    check(project.run())
    assert project.executions() == {"listed": 2, "parent": 1}
    project.root = Path(shutil.move(project.root, project.root.with_name("moved")))
    shutil.rmtree(project.root / ".stepwell/_store/local")
    if compute == "{}":  # only a job can tell what holds on its target
        planned = project.json("plan", "pipeline.py")["steps"]
        assert {step["status"] for step in planned} == {"reused"}
    check(project.run("-p", "salt=1"))
    assert project.executions() == {}


def test_a_path_beside_a_private_copy_works_in_the_next_step(project):
    project.pipeline("""
        @sw.step
        def make(as_file):
            (path := sw.context().output_dir / "a.txt").write_text("a")
            return sw.File(path) if as_file else sw.Dir(path.parent)

        @sw.step
        def convert(data):
            executed("convert")
            (path := data.path.with_suffix(".up")).write_text("A")
            return path, str(path.parent)

        @sw.step
        def read(paths, salt):
            return paths[0].read_text(), sorted(os.listdir(paths[1]))

        @sw.pipeline
        def main(salt: int = 0):
            return [read(convert(make(as_file)), salt) for as_file in (True, False)]
    """)
    for salt in range(2):
        found = project.run("-p", f"salt={salt}")["result"]
        assert found == [["A", ["a.txt", "a.up"]], ["A", ["out", "out.up"]]]
    assert project.executions() == {"convert": 2}


def test_an_item_that_reads_one_of_the_projects_files_depends_on_that_file_alone(project):
    project.pipeline("""
        @sw.step
        def names(folder):
            return sorted(map(str, folder.iterdir()))

        @sw.step
        def read(path):
            executed(Path(path).name)
            return Path(path).read_text()

        @sw.pipeline
        def main():
            return read.map(names(sw.Dir("data")))
    """)
    project.write("data/a", "1"), project.write("data/b", "2")
    project.run(), project.executions()
    project.write("data/b", "3")
    assert project.run()["result"] == ["1", "3"]
    assert project.executions() == {"b": 1}


@pytest.mark.slow
def test_a_plan_to_read_a_file_does_not_lead_into_another_checkout(project):
    project.write("a.csv", "a\n1\n")
    project.pipeline("""
        import polars as pl

        @sw.step
        def scan(file):
            return pl.scan_csv(file.path)

        @sw.step
        def total(plan):
            return plan.collect()["a"].sum()

        @sw.pipeline
        def main():
            return total(scan(sw.File("a.csv")))
    """)
    project.run()
    other = shutil.copytree(project.root, project.root.with_name("other"))
    project.write("a.csv", "a\n9\n")
    project.root = other
    assert project.run()["result"] == 1


@pytest.mark.slow
def test_a_job_with_its_own_copy_of_the_project_has_the_folders_and_the_paths(project):
    project.write("../plugin/away.py", AWAY)
    project.write("../plugin/away-1.dist-info/METADATA", "Name: away\nVersion: 1")
    project.write(
        "../plugin/away-1.dist-info/entry_points.txt", "[stepwell.backends]\naway = away:Away"
    )
    project.env["PYTHONPATH"] = str(project.root.parent / "plugin")
    project.write("stepwell.yaml", "compute: {away: {backend: away}}")
    project.write(".gitignore", "img")
    project.write("img/cats/1.txt", "a")
    project.pipeline("""
        @sw.step
        def listed(folder):
            return list(folder.rglob("*.txt"))

        @sw.step
        def read(path):
            return Path(path).parent.name + Path(path).read_text()

        @sw.pipeline
        def main():
            there = {"tags": ["away"]}
            return [
                read.options(**there).map(sw.files("img/*/*.txt")),
                read.options(**there).map(listed(sw.Dir("img"))),
                read.map(listed.options(**there, name="far")(sw.Dir("img"))),
            ]
    """)
    assert project.run()["result"] == [["catsa"]] * 3
    (project.root / "img/cats").rename(project.root / "img/dogs")
    assert project.run()["result"] == [["dogsa"]] * 3

    project.write("img/dogs/.env", "made-up-password")
    project.write("img/dogs/1.txt", "b")
    project.edit("pipeline.py", 'listed.options(**there, name="far")', "listed")
    assert project.run()["result"] == [["dogsb"]] * 3
    stored = (each for each in (project.root / ".stepwell").rglob("*") if each.is_file())
    assert not any(b"made-up-password" in each.read_bytes() for each in stored)
