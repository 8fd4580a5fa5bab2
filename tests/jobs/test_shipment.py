import json
import subprocess
from contextlib import closing

import pytest

from stepwell.backends.local.container import ContainerBackend
from stepwell.backends.local.target import LocalTarget
from stepwell.config.settings import Settings
from stepwell.jobs import shipment as shipment_module
from stepwell.jobs.shipment import Shipment
from stepwell.jobs.targets import ComputeTargets
from stepwell.loading.program import Program
from stepwell.model.errors import UsageError
from stepwell.reuse.left_behind import MANIFEST, shipping_rule
from stepwell.store.store import Store


@pytest.fixture
def store(project):
    store = Store("kept", project.root, create=True)
    yield store
    store.close()


def shipped(project, store):
    files = Shipment(project.root, store.own).upload(store)
    return {file.path for file in files if file.digest} - {MANIFEST}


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


def test_what_goes_is_what_git_does_not_ignore(project, store, monkeypatch):
    rules = project.write("../my rules", "*.bak\nscratch/\n")
    config = project.write("../gitconfig", f'[core]\nexcludesFile = "{rules}"\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    subprocess.run(["git", "init", "-q"], cwd=project.root, check=True)
    project.write(".git/info/exclude", "mine.txt\n")
    project.write(".gitignore", "# data\n\n*.csv\n!keep.bak\nout/*\n!out/.keep\n!a/\n")
    project.write("a/.gitignore", "!*/\n!b/one.csv\n")
    for folder in ("", "a/", "a/b/", "out/", "scratch/"):
        for name in ("one.csv", "x.bak", "keep.bak", "mine.txt", ".keep", "code.py"):
            project.write(folder + name, "")
    asked = ["git", "ls-files", "--others", "--exclude-standard"]
    assert shipped(project, store) == set(
        subprocess.check_output(asked, cwd=project.root, text=True).split()
    )


def test_credentials_go_only_if_they_are_named(project, store):
    key = f"-----BEGIN PRIVATE KEY-----\n{'A' * 200}\n"
    private = {"prod.env", ".envrc", "conf/.netrc", ".aws/config", "conf/tls.pem", "deploy"}
    private |= {".env_prod", "secrets/db", "conf/credentials_dev.yml", "hf_token.txt", "token.json"}
    project.write("secrets/load.py", "")
    for name in private:
        project.write(name, key if name == "deploy" else "")
    project.write("conf/account.json", json.dumps({"private_key": key}))
    project.write("conf/.git/HEAD", "")
    (project.root / "settings").symlink_to("prod.env")
    project.write(".gitignore", "!*")
    project.write(".stepwellignore", "!conf/\n!*.json")
    plain = {".gitignore", ".stepwellignore", "pyproject.toml", "secrets/load.py"}
    assert shipped(project, store) == plain
    project.write(".stepwellignore", "!.aws/\n!*.pem\n!deploy")
    assert shipped(project, store) == plain | {".aws/config", "conf/tls.pem", "deploy"}


def test_a_file_comes_back_from_an_ignored_folder(project, store):
    project.write(".gitignore", "data/\n*.csv")
    project.write(".stepwellignore", f"{shipping_rule('data/a/[1].csv')}\n!data/b/")
    for name in ("a/[1].csv", "a/1.csv", "b/c/2.csv", "3.txt"):
        project.write(f"data/{name}", "")
    data = {path for path in shipped(project, store) if path.startswith("data/")}
    assert data == {"data/a/[1].csv", "data/b/c/2.csv"}


def test_a_linked_folder_goes_as_a_copy_unless_it_is_large(project, store, monkeypatch):
    monkeypatch.setattr(shipment_module, "MAX_LINKED_BYTES", 1000)
    package = project.write("../shared/lib/a.py", "").parent
    (package / "loop").symlink_to("..")
    (project.root / "lib").symlink_to(package)
    (project.root / "big").symlink_to(project.write("../big/b.py", "#" * 2000).parent)
    assert shipped(project, store) == {"lib/a.py", "pyproject.toml"}
    shipment = Shipment(project.root, store.own)
    shipment.check([str(project.root / "lib/a.py")], only_the_root=True)
    with pytest.raises(UsageError, match="big, a linked folder that isn't shipped"):
        shipment.check([str(project.root / "big/b.py")], only_the_root=True)


def test_a_pattern_that_git_would_pass_over_is_passed_over(project, store):
    project.write(".gitignore", "!\nbuild\\\n[z-a]\n*.csv\n")
    project.write("big.csv", "")
    assert shipped(project, store) == {".gitignore", "pyproject.toml"}


def test_a_file_that_vanishes_meanwhile_is_left_out(project, store):
    passing = project.write("passing.tmp", "")
    shipment = Shipment(project.root, store.own)
    passing.unlink()
    assert [file.path for file in shipment.upload(store) if file.digest] == ["pyproject.toml"]


def test_a_link_to_an_ignored_folder_leads_nowhere(project, store):
    project.write(".gitignore", "data/")
    project.write("data/a.csv", "")
    (project.root / "link").symlink_to("data")
    assert not Shipment(project.root, store.own).is_faithful("link/a.csv", False)


def test_another_python_of_an_image_is_another_environment(project, store, monkeypatch):
    monkeypatch.setattr(ContainerBackend, "image", lambda self: "train@sha256:0")

    def environment(**keys):
        settings = Settings(project.root, "kept", compute={"a": LocalTarget(image="train", **keys)})
        return ComputeTargets(settings)["a"].visibility(store, Program(project.root), print).image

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
    monkeypatch.setattr(shipment_module, "MAX_BYTES", 1000)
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
