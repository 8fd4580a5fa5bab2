"""Writing Batch Shipyard's job files, with a storage account named `data`."""

import json

from ruamel.yaml import YAML


def write_jobs(project, *tasks, **job):
    jobs = {"job_specifications": [{"id": "work", **job, "tasks": list(tasks)}]}
    # Through JSON, so that equal parts don't become aliases.
    YAML().dump(json.loads(json.dumps(jobs)), project.root / "jobs.yaml")


def configure(project, account="./blobs", config=None, **section):
    shipyard = {"storage_accounts": {"data": account}, **section}
    project.write("stepwell.yaml", json.dumps({"shipyard": shipyard, **(config or {})}))


def blobs(remote_path, **keys):
    return {"storage_account_settings": "data", "remote_path": remote_path, **keys}


def storage(remote_path, **keys):
    return {"azure_storage": [blobs(remote_path, **keys)]}


def per_blob(remote_path, task_filepath="file_name", **keys):
    return {"file": {"azure_storage": blobs(remote_path, **keys), "task_filepath": task_filepath}}


def run_jobs(project, *flags, **options):
    return project.run(*flags, target="jobs.yaml", **options)


def log_of(report, step_id):
    return (report.folder(step_id) / "log.txt").read_text()


def counts(report, step_id):
    items = report.step(step_id)["items"]
    return items["ran"], items["reused"]


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
