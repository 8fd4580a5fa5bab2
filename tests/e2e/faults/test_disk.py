"""A reused run takes next to no space, and its step folders hold nothing that is damaged."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.faulty import contents, disk_use, stored
from support.projects import STEPWELL, Project

MODEL = b"M" * 3_000_000
TRAINING = """
    @sw.step
    def train():
        executed("train")
        for step in range(5000):
            sw.log_metric("loss", 1 / (step + 1), step=step)
            print(f"step {step} of 5000, and all is well")
        (sw.context().output_dir / "model.bin").write_bytes(b"M" * 3_000_000)
        (sw.context().output_dir / "note.txt").write_text("fine")
        return b"V" * 2_000_000

    @sw.step
    def fold(number):
        for step in range(2000):
            sw.log_metric("loss", number + step / 7)
        (sw.context().output_dir / "fold.bin").write_bytes(bytes([number]) * 600_000)

    @sw.pipeline
    def main():
        fold.map(range(3))
        train()
"""


def test_a_reused_run_adds_little_and_an_edit_in_its_folder_reaches_no_result(project):
    project.pipeline(TRAINING)
    first = project.run()
    before = disk_use(project.root / ".stepwell")
    second = project.run()
    assert disk_use(project.root / ".stepwell") - before < 150_000
    folder = second.folder("train")
    assert (folder / "model.bin").read_bytes() == MODEL
    assert (folder / "log.txt").read_text().count("all is well") == 5000
    for place, item, count in (folder, "", 5000), (second.folder("fold") / "items/2", "2", 2000):
        points = place / json.loads((place / "step.json").read_text())["points"]
        assert len(json.loads(points.read_text())[item]) == count

    made = json.loads((first.folder("train") / "step.json").read_text())
    assert len(made["series"]["loss"]) == 5000

    for name in "model.bin", "note.txt", "metric-points.json", "log.txt":
        status = (folder / name).stat()
        (folder / name).chmod(0o644)
        (folder / name).write_bytes(bytes(status.st_size))
        os.utime(folder / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (first.folder("train") / "note.txt").read_text() == "fine"
    third = project.run()
    assert set(third.statuses.values()) == {"reused"}
    assert (third.folder("train") / "model.bin").read_bytes() == MODEL
    assert (third.folder("train") / "log.txt").read_text().count("all is well") == 5000
    project.cli("gc")
    assert project.cli("get", second["id"], "train", "model.bin").stdout == MODEL.decode()
    assert project.json("show", second["id"])["steps"] == second["steps"]
    # A run that makes the same file again has its own.
    fresh = project.run("--no-cache").folder("train") / "model.bin"
    assert not fresh.samefile(third.folder("train") / "model.bin")


def test_a_resumed_steps_folder_keeps_a_failed_attempts_files_apart(project):
    project.pipeline("""
        @sw.step
        def train(names):
            is_mended = os.path.exists("mended")
            for name in names[is_mended]:
                (path := sw.context().output_dir / name).parent.mkdir(exist_ok=True)
                path.write_text(name)
            assert is_mended

        @sw.pipeline
        def main():
            train([["half", "a", "b/c"], ["a/c", "b"]])
            count = 1 if os.path.exists("mended") else 2
            train.options(name="fold", allow_failures=2).map([[["half"], []]] * count)
    """)
    project.run("-j", "3", code=1)
    project.write("mended", "")
    project.cli("resume")
    (run,) = project.root.glob(".stepwell/runs/main/*")
    files = {name for name in contents(run) if not name.endswith((".txt", ".json"))}
    aside = {f"train/files-before-resume/{name}" for name in ("half", "a", "b/c")}
    items = {"fold/items/0/files-before-resume/half", "fold/items/1/half"}
    assert files == {"train/a/c", "train/b", *aside, *items}
    assert project.json("get", "fold")["files"] == ["value.json"]


def test_a_large_object_that_turned_to_zeros_is_made_again(project):
    project.pipeline(TRAINING)
    project.run()
    for size in 3_000_000, 2_000_000:
        (path,) = (path for path in stored(project, "objects") if path.stat().st_size == size)
        path.write_bytes(bytes(size))
        shutil.rmtree(project.root / ".stepwell/_store/copies")
        report = project.run()
        assert report.statuses == {"train": "ran", "fold": "reused"}
        assert report.reasons("train")[0][0] == "damaged"
        assert (report.folder("train") / "model.bin").read_bytes() == MODEL
    assert project.json("verify")["ok"]


@pytest.mark.slow
def test_a_bucket_names_large_files_and_mends_what_a_reader_found(s3_bucket, project, monkeypatch):
    from stepwell.filesystems.volume import open_volume

    project.env |= s3_bucket.env | {"STEPWELL_STORE": s3_bucket.url}
    for name, value in s3_bucket.env.items():
        monkeypatch.setenv(name, value)
    volume = open_volume(s3_bucket.url, project.root)
    project.pipeline(TRAINING)
    made, reused = (f"runs/main/{project.run()['id']}/train" for _ in range(2))
    assert volume.get(f"{made}/model.bin") == MODEL
    assert (volume.get(f"{reused}/model.bin"), volume.get(f"{reused}/note.txt")) == (None, b"fine")
    key = json.loads(volume.get(f"{reused}/step.json"))["objects"]["model.bin"]
    assert volume.get(key) == MODEL
    for reader, code in (["get", "train", "model.bin"], 2), (["verify"], 1):
        volume.put(key, bytes(len(MODEL)))
        assert "\0" not in project.cli(*reader, code=code).stdout
        assert project.run().statuses["train"] == "ran"
        assert volume.get(key) == MODEL
    assert project.run().statuses["train"] == "reused"


@pytest.fixture
def open_folder():
    """Other users can't enter pytest's own folders."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root")
@pytest.mark.parametrize("mode", [0o2770, 0o775])
def test_a_groups_store_serves_each_member_whatever_the_umask(open_folder, mode):
    project, store = Project(open_folder / "project"), open_folder / "team"
    project.pipeline("""
        @sw.step
        def train(size):
            (sw.context().checkpoint_dir / "last").write_text("epoch 1")
            assert size
            (sw.context().output_dir / "model.bin").write_bytes(b"M" * size)

        @sw.pipeline
        def main(size: int = 3_000_000): train(size)
    """)
    store.mkdir()
    os.chown(store, 0, 61000)
    store.chmod(mode)

    def by(user, umask, *words, code=0):
        member = ["setpriv", f"--reuid={user}", f"--regid={user}", "--groups=61000"]
        command = [*member, *STEPWELL, *words, "--store", store, "--json"]
        done = subprocess.run(
            command, cwd=project.root, env=project.env, umask=umask, capture_output=True
        )
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)

    if subprocess.run(["setpriv", "--reuid=61001", *STEPWELL, "--version"]).returncode:
        pytest.skip("other users can't run this Python")
    failed = by(61001, 0o077, "run", "pipeline.py", "-p", "size=0", code=1)
    by(61001, 0o077, "run", "pipeline.py")
    before = disk_use(store)
    assert by(61002, 0o022, "run", "pipeline.py")["counts"] == {"reused": 1}
    assert disk_use(store) - before < 150_000
    assert by(61002, 0o022, "resume", failed["id"], code=1)["steps"][0]["error"]["kind"] == "error"
    by(61002, 0o022, "run", "pipeline.py", "-p", "size=5")
    assert len(by(61003, 0o027, "gc", "--max-size", "0")["runs"]) == 4
    assert not list(store.rglob("last"))
