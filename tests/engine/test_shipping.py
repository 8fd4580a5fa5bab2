from contextlib import closing

import pytest

from stepwell.backends.local.container import ContainerBackend
from stepwell.backends.local.target import LocalTarget
from stepwell.config.settings import Settings
from stepwell.engine.jobs import shipping
from stepwell.engine.jobs.shipping import Shipment
from stepwell.engine.sites import Sites
from stepwell.model.errors import UsageError
from stepwell.store.store import Store
from stepwell.worker.program import Program


@pytest.fixture
def store(project):
    store = Store("kept", project.root, create=True)
    yield store
    store.close()


def shipped(project, store):
    return {file.path for file in Shipment(project.root, store.own).upload(store) if file.digest}


def test_ignore_files_are_honoured_and_secrets_stay_behind(project, store):
    project.write(".gitignore", b"\xef\xbb\xbf*.csv\r\nbuild/\r\n")
    project.write(".stepwellignore", "notes\n!small.csv\n".encode("utf-16"))
    project.write("pkg/.gitignore", "local.py\n!table.csv\n")
    staying = ["big.csv", "build/a.py", "notes/a", "pkg/local.py", ".env", "stepwell.yaml"]
    staying += [".git/HEAD", "env/pyvenv.cfg", "pkg/__pycache__/a.pyc"]
    going = {"small.csv", "pkg/table.csv", "local.py", "é [1].txt"}
    for name in [*staying, *going]:
        project.write(name, name)
    rules = {".gitignore", ".stepwellignore", "pkg/.gitignore", "pyproject.toml"}
    assert shipped(project, store) == going | rules
    faithful = Shipment(project.root, store.own).is_faithful
    assert faithful("small.csv", False) and faithful("absent", False)
    assert not (faithful("build/a.py", False) or faithful("pkg", True) or faithful(".", True))


def test_a_pattern_that_git_would_pass_over_is_passed_over(project, store):
    project.write(".gitignore", "!\nbuild\\\n[z-a]\n*.csv\n")
    project.write("big.csv", "")
    assert shipped(project, store) == {".gitignore", "pyproject.toml"}


def test_a_file_that_vanishes_meanwhile_is_left_out(project, store):
    passing = project.write("passing.tmp", "")
    shipment = Shipment(project.root, store.own)
    passing.unlink()
    assert [file.path for file in shipment.upload(store)] == ["pyproject.toml"]


def test_a_link_to_an_ignored_folder_leads_nowhere(project, store):
    project.write(".gitignore", "data/")
    project.write("data/a.csv", "")
    (project.root / "link").symlink_to("data")
    assert not Shipment(project.root, store.own).is_faithful("link/a.csv", False)


def test_another_python_of_an_image_is_another_environment(project, store, monkeypatch):
    monkeypatch.setattr(ContainerBackend, "image", lambda self: "train@sha256:0")

    def environment(**keys):
        settings = Settings(project.root, "kept", compute={"a": LocalTarget(image="train", **keys)})
        return Sites(settings)["a"].vantage(store, Program(project.root), print).image

    assert environment() == environment(python="python3", cpus=2, env={"A": "b"}) == "sha256:0"
    others = environment(python="/opt/old/bin/python"), environment(env={"PYTHONPATH": "/old"})
    assert len({environment(), *others}) == 3


def test_one_edit_uploads_one_file(project, store):
    for number in range(20):
        project.write(f"module{number}.py", f"X = {number}")
    shipped(project, store)

    def objects():
        return {(path, path.stat().st_ino) for path in store.objects.folder.glob("*/*")}

    before = objects()
    project.write("module3.py", "X = 'edited'")
    with closing(Store("kept", project.root, create=True)) as later:
        shipped(project, later)
    assert [path.read_text() for path, _ in objects() - before] == ["X = 'edited'"]


def test_a_project_that_is_too_large_names_its_largest_files(project, store, monkeypatch):
    monkeypatch.setattr(shipping, "MAX_BYTES", 1000)
    project.write("dump.bin", b"x" * 2000)
    with pytest.raises(UsageError, match=r"largest files are dump\.bin"):
        Shipment(project.root, store.own).check([], only_the_root=False)


def test_a_needed_module_that_would_be_left_out_is_found_first(project):
    sbatch = [
        project.write(f"../bin/{name}", "#!/bin/sh\nexit 1\n")
        for name in ("sbatch", "squeue", "scancel", "scontrol", "sinfo")
    ]
    for program in sbatch:
        program.chmod(0o755)
    project.env["PATH"] += f":{sbatch[0].parent}"
    project.write("stepwell.yaml", "compute: {__default__: {backend: slurm}}")
    project.write(".gitignore", "generated.py")
    project.write("generated.py", "VALUE = 1")
    project.pipeline("""
        @sw.step
        def lazy():
            import generated
            return generated.VALUE

        @sw.pipeline
        def main():
            return lazy()
    """)
    assert (
        "need generated.py, which is ignored" in project.cli("check", "pipeline.py", code=2).stderr
    )
    project.write(".stepwellignore", "!generated.py")
    project.cli("check", "pipeline.py")
