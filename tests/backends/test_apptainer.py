"""Images under real Apptainer, here and on Slurm."""

import json
import os
import subprocess

import pytest
from engines.images import python_image, shell_image
from engines.jobs import only_on

pytestmark = pytest.mark.slow

PROGRAMS = "/opt/apptainer/bin"
JOB = """
job_specifications:
- id: far
  tasks:
  - id: look
    %s
    environment_variables: {WORD: hello}
    command: echo $WORD $(readlink /bin/ls) $PWD > seen
"""


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for name, image in ("shell", shell_image()), ("python", python_image()):
        (folder / f"{name}.tar").write_bytes(image.archive(f"localhost/{name}:1"))
        build = ["build", "--mksquashfs-args=-noI -noD -noF", f"{name}.sif"]
        words = [f"{PROGRAMS}/apptainer", "-q", *build, f"docker-archive:{name}.tar"]
        subprocess.run(words, cwd=folder, env={"PATH": f"{PROGRAMS}:{os.defpath}"}, check=True)
    return folder


@only_on("slurm")
@pytest.mark.parametrize("backend", ["local", "slurm"])
def test_steps_and_tasks_run_in_their_images(engine, images, project, backend):
    project.env |= engine.env | {"PATH": f"{project.env['PATH']}:{PROGRAMS}"}
    target = {"backend": backend} | ({"engine": "apptainer"} if backend == "local" else {})
    far = target | {"image": str(images / "python.sif")}
    project.write("stepwell.yaml", json.dumps({"compute": {"far": far}}))
    project.pipeline("""
        link = sw.command("readlink /bin/ls > {out}/link", tags=["far"])

        @sw.step(tags=["far"])
        def where(folder): return sys.executable, (folder.path / "link").read_text()

        @sw.pipeline
        def main(): return where(link())
    """)
    assert project.run()["result"] == ["/usr/local/bin/python3", "busybox\n"]
    assert project.run().statuses["where"] == "reused"

    settings = {"compute": {"far": {"backend": backend}}, "shipyard": {"cache": True}}
    project.write("stepwell.yaml", json.dumps(settings))
    for image in (images / "shell.sif", f"docker-archive:{images}/shell.tar"):
        project.write("jobs.yaml", JOB % f"singularity_image: {image}")
        assert project.run(target="jobs.yaml").statuses == {"look": "ran"}
        seen = project.cli("get", "latest", "look", "seen").stdout
        assert seen == "hello busybox /mnt/batch/tasks/task/wd\n"
        assert project.run(target="jobs.yaml").statuses == {"look": "reused"}

    project.write("setup.sh", "export FIRST=one")
    before = f"'. \"{project.root}/setup.sh\"; echo $FIRST > made'"
    keys = [
        f"singularity_image: {images}/shell.sif",
        "additional_singularity_options: [--cleanenv]",
        f"multi_instance: {{num_instances: 2, pre_execution_command: {before}}}",
    ]
    project.write("jobs.yaml", (JOB % "\n    ".join(keys)).replace("$PWD", "$(cat made)"))
    for word in ("one", "two") if backend == "local" else ():
        project.write("setup.sh", f"export FIRST={word}")
        project.run(target="jobs.yaml")
        assert project.cli("get", "latest", "look", "seen").stdout == f"hello busybox {word}\n"
