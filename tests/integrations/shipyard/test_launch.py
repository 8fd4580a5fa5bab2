"""Tasks in podman's containers, with their data on Azurite."""

import sys
from urllib.parse import unquote

import pytest
from engines import container_engine
from engines.images import SHELL_IMAGE, Image, shell_image
from servers.filling import clone_in_azurite
from servers.processes import Azurite
from servers.proxy import Proxy
from support.job_files import (
    configure,
    counts,
    log_of,
    run_jobs,
    stored_bytes,
    write_jobs,
)

pytestmark = pytest.mark.slow

IMAGE = "localhost/job-files:test"
MATCHES = [f"deep/path/{number}.csv" for number in range(9)] + ["deep/path/it's $(touch ran).csv"]
JOBS = """
    job_specifications:
    - id: score
      gpu: true
      infiniband: true
      default_working_dir: container
      environment_variables: {LABEL: job, SCALE: 2}
      data_volumes: [models]
      shared_data_volumes: [scratch]
      tasks:
      - id: null
        docker_image: %(image)s
        environment_variables: {LABEL: task}
        task_factory:
          file:
            azure_storage:
              storage_account_settings: data
              remote_path: data
              include: ['deep/path/*.csv']
            task_filepath: file_name
        resource_files:
        - {blob_source: '%(script)s', file_path: bin/score, file_mode: '0750'}
        command: /bin/sh -c 'pwd; cd $AZ_BATCH_TASK_WORKING_DIR && bin/score {file_name}'
        output_data:
          azure_storage:
          - storage_account_settings: data
            remote_path: results/parts
            local_path: $AZ_BATCH_TASK_WORKING_DIR
            include: ['*.out']
      merge_task:
        id: null
        docker_image: %(image)s
        default_working_dir: batch
        input_data:
          azure_storage:
          - {storage_account_settings: data, remote_path: results/parts}
        command: /bin/sh -c "cat parts/*.out | sort | uniq -c > all"
        output_data:
          azure_storage:
          - storage_account_settings: data
            remote_path: results
            local_path: $AZ_BATCH_TASK_WORKING_DIR/all
"""
SCRIPT = b"""#!/bin/sh
echo ran >> /scratch/log
echo $(cat "$1" /models/model) $LABEL $SCALE > "$1.out"
"""


@pytest.fixture(scope="module")
def full_azurite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("azurite")
    keys = [*MATCHES, "deep/path/notes.txt", *(f"deep/{number}.csv" for number in range(9_989))]
    with Azurite(folder) as server:
        server.make_bucket("data")
        server.request("PUT", f"data/{keys[0]}", b"x")
    clone_in_azurite(folder, keys)
    with Azurite(folder) as server:
        yield server


@pytest.fixture(scope="module")
def podman(full_azurite, tmp_path_factory):
    """It starts after the server, as its bridge would pass for a route out."""
    with container_engine.start(tmp_path_factory.mktemp("podman")) as engine:
        container_engine.load(engine, Image(shell_image().layers), IMAGE)
        yield engine


@pytest.fixture
def project(project, podman, no_cloud):
    project.env = {k: v for k, v in project.env.items() if not k.startswith("AZURE_")}
    project.env |= podman.env | no_cloud
    return project


ON_PODMAN = {"compute": {"__default__": {"engine": "podman"}}}


def test_ten_blobs_among_ten_thousand(project, podman, full_azurite):
    server = full_azurite
    server.make_bucket("tools")
    server.request("PUT", "tools/score", SCRIPT)
    project.write("models/model", "-m1")
    volumes = {
        "models": {"host_path": "models", "container_path": "/models", "bind_options": "ro"},
        "scratch": {"host_path": "scratch", "container_path": "/scratch"},
    }
    configure(project, server.account, ON_PODMAN, volumes=volumes, cache=True)
    with Proxy(server.port) as proxy:
        project.env |= server.client_env(proxy.url)
        script = f"{proxy.url}/{server.account}/tools/score?{server.sas()}"
        project.write("jobs.yaml", JOBS % {"image": IMAGE, "script": script})
        before = podman.submitted()
        first = run_jobs(project)
        [listing] = [each for each in proxy.requests if "/data?" in each.path]
        assert (listing.keys, "prefix=deep/path/" in unquote(listing.path)) == (11, True)
        assert first.statuses == {"task-factory": "ran", "merge-task-00000": "ran"}
        assert (counts(first, "task-factory"), podman.submitted() - before) == ((10, 0), 11)
        assert server.request("GET", "results/all").split() == b"10 x-m1 task 2".split()
        assert log_of(first, "task-factory").count("] /\n") == 10
        assert "jobs.yaml:5: 'infiniband' is ignored" in first.stderr
        assert "'score' asks for GPUs, and runs without" in first.stderr
        stored, signature = stored_bytes(project.root / ".stepwell"), script.rpartition("sig=")[2]
        for secret in (server.secret, signature, unquote(signature)):
            assert secret.encode() not in stored

        # The same bytes under a new version are no change.
        server.request("PUT", f"data/{MATCHES[0]}", b"x")
        server.request("PUT", "results/parts/1.csv.out", b"x-m1 task 2\n")
        assert set(run_jobs(project).statuses.values()) == {"reused"}

        server.request("PUT", f"data/{MATCHES[2]}", b"y")
        server.request("DELETE", "results/parts/3.csv.out")
        third = run_jobs(project)
        assert counts(third, "task-factory") == (2, 8)
        assert server.request("GET", "results/all").split()[::4] == [b"9", b"1"]
        assert (project.root / "scratch/log").read_text() == "ran\n" * 12

        project.write("models/model", "-m2")
        [planned, _] = project.json("plan", "jobs.yaml")["steps"]
        assert planned["items"] == {"will_run": 10, "reused": 0}
        assert [reason["subject"] for reason in planned["reasons"]] == ["data_volumes[/models]"]


def test_entry_points_run_options_and_the_image_in_the_key(project, podman):
    name = "localhost/moving:test"
    container_engine.load(podman, Image(shell_image().layers, ("default",), ("echo",)), name)
    configure(project, config=ON_PODMAN)
    options = ["-e EXTRA=1", "--rm", "-v $AZ_BATCH_TASK_WORKING_DIR:/work", "-w /work"]
    write_jobs(
        project,
        {"id": "own", "docker_image": name, "command": "-n $AZ_BATCH_TASK_ID"},
        {"id": "bare", "docker_image": name},
        {
            "id": "options",
            "docker_image": SHELL_IMAGE,
            "entrypoint": "/bin/sh -c",
            "command": "'echo $EXTRA $PATH $(pwd) $(id -u) $(df -k /dev/shm | grep -c 2048) > a; "
            f"ln -s {sys.executable} leak'",
            "environment_variables": {"PATH": "/bin:/own"},
            "additional_docker_run_options": options,
            "shm_size": "2m",
        },
        user_identity={"specific_user": {"uid": 1234, "gid": 1234}},
    )
    first = run_jobs(project)
    assert (log_of(first, "own").strip(), log_of(first, "bare")) == ("own", "default\n")
    assert (first.folder("options") / "a").read_text() == "1 /bin:/own /work 1234 1\n"
    assert not (first.folder("options") / "leak").exists()
    assert "shipyard: {cache: true}" in first.stderr
    assert run_jobs(project, "--until", "bare").reasons("bare") == [("uncheckable", "podman")]
    configure(project, config=ON_PODMAN, cache=True)
    container_engine.load(podman, Image(shell_image().layers, ("moved",), ("echo",)), name)
    last = run_jobs(project)
    assert (last.reasons("bare"), last.statuses["options"]) == ([("image", "the image")], "reused")


def test_data_that_passes_through_a_volume(project):
    volumes = {"work": {"host_path": "work", "container_path": "/work"}}
    configure(project, config=ON_PODMAN, volumes=volumes, cache=True)
    project.write("work/given", "1")

    def outcome(made="a"):
        make = {"id": "make", "command": f"echo {made} > /work/made"}
        use = {"id": "use", "depends_on": ["make"], "command": "cat /work/given /work/made"}
        tasks = [task | {"docker_image": IMAGE} for task in (make, use)]
        write_jobs(project, *tasks, data_volumes=["work"])
        run = run_jobs(project)
        return *run.statuses.values(), log_of(run, "use").strip()

    assert outcome() == ("ran", "ran", "1a")
    assert outcome("b") == ("ran", "ran", "1b")
    # The first result is no use while the volume holds the second one's file.
    assert outcome() == ("ran", "reused", "1a")
    assert outcome() == ("reused", "reused", "1a")
    project.write("work/given", "2")
    assert outcome() == ("ran", "ran", "2a")
    # To this job, what another one writes is an input like any other.
    other = {"docker_image": IMAGE, "command": "echo 3 > /work/given"}
    write_jobs(project, other, id="other", data_volumes=["work"])
    run_jobs(project)
    assert outcome() == ("ran", "ran", "3\na")
