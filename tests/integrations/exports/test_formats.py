"""Exports of what isn't a Python file."""

import pytest
from integrations.exports.job_runner import PipelineRun, export_quickly
from support.job_files import configure, log_of, per_blob, storage, stored_bytes, write_jobs
from support.kedro_projects import KedroProject

pytestmark = pytest.mark.slow


def export(project, target, *flags, code=0):
    return export_quickly(project, target, "--image", "localhost/task:1", *flags, code=code)


def test_a_job_file(project):
    configure(project, volumes={"work": {"host_path": "work", "container_path": "/work"}})
    project.write("blobs/in/a b.txt", "text")
    for keys, words in [
        ({"docker_image": "alpine"}, "names its own image, alpine"),
        ({"output_data": storage("out")}, "keeps data in blobs/out"),
        ({"data_volumes": ["work"]}, "keeps data in work"),
        ({"environment_variables": {"API_KEY": "hunter222"}}, "jobs.yaml, which holds a secret"),
    ]:
        write_jobs(project, {"command": "true", **keys})
        assert words in export(project, "jobs.yaml", code=2)
    assert b"hunter222" not in stored_bytes(project.root / ".stepwell")

    command = "cat {file_name} > $AZ_BATCH_NODE_SHARED_DIR/$AZ_BATCH_TASK_ID"
    merge = {"command": "cd $AZ_BATCH_NODE_SHARED_DIR; grep -H . *"}
    write_jobs(project, {"task_factory": per_blob("in"), "command": command}, merge_task=merge)
    export(project, "jobs.yaml")
    report = PipelineRun(project, "run_1").run().report()
    assert report.statuses == {"task-factory": "ran", "merge-task-00000": "ran"}
    assert log_of(report, "merge-task-00000") == "task-00000:text\n"


def test_a_kedro_project(tmp_path):
    project = KedroProject(tmp_path.resolve() / "my project").small(
        """
        def nodes():
            return [
                Node(lambda raw, n: (raw, n), ["raw", "params:n"], ["file", "memory"], name="a"),
                Node(lambda file, memory: file * memory, ["file", "memory"], "out", name="b"),
            ]
        """,
        catalog="""
        raw: {type: text.TextDataset, filepath: data/raw.txt}
        file: {type: text.TextDataset, filepath: data/file.txt}
        """,
    )
    project.write("data/raw.txt", "x")
    project.write("conf/prod/credentials.yml", "db: {password: hunter222}")
    export(project, ".", "--env", "prod", "-p", "n=2")
    report = PipelineRun(project, "run_1", n=3).run().report()
    assert (report["status"], report["result"]) == ("succeeded", {"out": "xxx"})
    assert b"hunter222" not in stored_bytes(project.root / ".stepwell")
