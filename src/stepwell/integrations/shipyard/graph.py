"""This module turns a job file into a pipeline: it gives the tasks their ids and dependencies."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from stepwell.authoring.data import Dir, File
from stepwell.authoring.pipeline import Pipeline
from stepwell.backends.local.target import usable_gpus
from stepwell.backends.registry import LOCAL
from stepwell.config.settings import Settings
from stepwell.fingerprint.files import FileDigests
from stepwell.integrations.frontend.files import FileKey, remarks_on, say
from stepwell.integrations.frontend.graph import NamedTask, TaskResult, build_pipeline
from stepwell.integrations.shipyard import schema
from stepwell.integrations.shipyard.drafts import FileSettings, TaskDraft, draft_of
from stepwell.integrations.shipyard.folders import inputs_digest
from stepwell.integrations.shipyard.recipe import PREPARATION_FOLDER, Numbering, VolumeMount
from stepwell.integrations.shipyard.schema import read_jobs
from stepwell.integrations.shipyard.task import UPSTREAM, ShipyardTask
from stepwell.integrations.shipyard.transfers import BlobSource
from stepwell.jobs.targets import place_of
from stepwell.model.names import StepIds, did_you_mean, suggest
from stepwell.store.trees import digest_of


def pipeline_of(path: Path, only: str, setup: FileSettings) -> Pipeline[..., Any]:
    """Make the pipeline of a job file, or of `only` one of its jobs."""
    jobs = read_jobs(path, only)
    drafts: list[TaskDraft] = []
    for job, place in jobs:
        if any(draft.job.id == job.id for draft in drafts):
            raise (place / "id").mistake(f"two jobs have the id '{job.id}'", "Rename one.")
        drafts += drafts_of(job, place, setup)
    has_several = len(jobs[0][1].document.parsed["job_specifications"]) > 1
    ids = StepIds()
    for draft in drafts:
        draft.given.name = ids.next(f"{draft.job.id}." * has_several + draft.given.name)
    _link_task_files(drafts)
    for job, _ in jobs if setup.section.cache else ():
        name = os.path.relpath(path, setup.settings.root), job.id
        _follow_volumes([draft for draft in drafts if draft.job is job], name, setup.settings)
    tasks = [_named_task(draft, setup.section.cache) for draft in drafts]
    title = jobs[0][0].id if len(jobs) == 1 else path.stem
    pipeline = build_pipeline(
        title, path, tasks, setup.settings, needs_key="depends_on", image_key="docker_image"
    )
    say(_notices(drafts, setup))
    return pipeline


def _named_task(draft: TaskDraft, cache: bool) -> NamedTask:
    names = [each.given.name for each in draft.needs]
    arguments = draft.arguments | {f"{UPSTREAM}[{name}]": TaskResult(name) for name in names}
    options = {**draft.options, "tags": [draft.job.id], "cache": cache or None}
    if draft.numbered_before:
        arguments["numbered_before"] = [each.selection("count") for each in draft.numbered_before]
        options["ignore"] = ["numbered_before"]
    items = draft.items.selection("files") if isinstance(draft.items, BlobSource) else draft.items
    if draft.satisfies:
        # Only a map may have failures and still let the steps after it run.
        options["allow_failures"], items = 1.0, [[]] if items is None else items
    if items is None:
        arguments["item"] = None
    function = ShipyardTask(draft.recipe, draft.given)
    return NamedTask(
        draft.given.name, draft.place, function, arguments, (), options, items, draft.is_last
    )


def _link_task_files(drafts: list[TaskDraft]) -> None:
    """Find the task that each `azure_batch` entry of `input_data` takes files from."""
    tasks = {(d.job.id, name): d for d in drafts if d.items is None for name in d.ids}
    for draft in drafts:
        for argument, value in draft.arguments.items():
            if type(value) is tuple:
                files, place = value
                if (source := tasks.get((files.job_id, files.task_id))) is None:
                    raise place.mistake(
                        f"this run has no single task '{files.task_id}' in a job '{files.job_id}'",
                        "Put both jobs in one file, or pass the files through `output_data`.",
                    )
                source.recipe.keeps_folder = True
                draft.arguments[argument] = TaskResult(source.given.name)


def _host_mounts(draft: TaskDraft) -> Iterator[VolumeMount]:
    return (mount for mount in draft.recipe.mounts if draft.in_container and mount.is_of_the_host)


def _follow_volumes(drafts: list[TaskDraft], job: object, settings: Settings) -> None:
    """Make what is in the volumes count. What another job left there is an input of this one."""
    local = place_of(settings).local
    writable = (m.host_path for d in drafts for m in _host_mounts(d) if not m.is_read_only)
    change_logs = {path: str(local / "volumes" / digest_of(job, path)) for path in writable}
    index = local / f"volumes-{os.uname().nodename}.sqlite"
    with closing(FileDigests(index if local.is_dir() else None)) as digests:
        inputs = {path: inputs_digest(path, change_logs[path], digests) for path in change_logs}
    for draft in drafts:
        # A task outside a container may write to any of them, for a container to read.
        if not draft.in_container and draft.target.backend == LOCAL:
            draft.given.change_logs = change_logs
        for mount in _host_mounts(draft):
            path, argument = mount.host_path, f"data_volumes[{mount.container_path}]"
            if not mount.is_read_only:
                draft.arguments[argument] = inputs[path]
                draft.given.change_logs[path] = change_logs[path]
            elif os.path.isdir(path) or os.path.isfile(path):
                draft.arguments[argument] = Dir(path) if os.path.isdir(path) else File(path)


def _notices(drafts: list[TaskDraft], setup: FileSettings) -> Iterator[str]:
    yield from remarks_on(setup.without_container, "is ignored for a task without an image")
    jobs = {draft.job.id: draft.job_place for draft in drafts}
    routes = setup.settings.routes.keys()
    for job, place in jobs.items():
        if job not in routes and (question := did_you_mean(job, routes - jobs.keys())):
            yield place.remark(f"no `compute` key names the job '{job}'. {question}")
    for draft in drafts:
        target, job = draft.target, draft.job.id
        if draft.given.gpus and not (target.gpus or (target.backend == LOCAL and usable_gpus())):
            yield jobs[job].remark(f"'{job}' asks for GPUs, and runs without: its target has none")


def drafts_of(job: schema.JobSpecification, place: FileKey, setup: FileSettings) -> list[TaskDraft]:
    """Draft the steps of one job, from its preparation to its release."""
    if not job.tasks:
        raise (place / "tasks").mistake(f"the job '{job.id}' has no tasks", "Add one.")
    tasks = [
        draft_of(job, place, task, place / "tasks" / number, setup)
        for number, task in enumerate(job.tasks)
    ]
    merge = []
    if job.merge_task:
        merge = [draft_of(job, place, job.merge_task, place / "merge_task", setup)]
        merge[0].needs += tasks
    _number([*tasks, *merge])
    _link(tasks)
    _tell_apart([*tasks, *merge])
    preparation = list(_job_command(job, place, "job_preparation", setup))
    for draft in preparation:
        draft.recipe.folder = PREPARATION_FOLDER
        for later in (*tasks, *merge):
            later.needs.insert(0, draft)
    release = list(_job_command(job, place, "job_release", setup))
    for draft in release:
        draft.is_last = True
    return [*preparation, *tasks, *merge, *release]


def _job_command(
    job: schema.JobSpecification, place: FileKey, key: str, setup: FileSettings
) -> Iterator[TaskDraft]:
    if given := getattr(job, key):
        task = schema.MergeTask(id=key.replace("_", "-"), command=given.command)
        shared = schema.JobSpecification(
            id=job.id, tasks=[], environment_variables=job.environment_variables
        )
        shared.input_data = job.input_data if key == "job_preparation" else None
        yield draft_of(shared, place, task, place / key, setup)


def _number(drafts: list[TaskDraft]) -> None:
    """Give ids to the tasks that lack them. Each prefix's series skips the file's own ids."""
    written: dict[str, TaskDraft] = {}
    for draft in drafts:
        if draft.task.id and written.setdefault(draft.task.id, draft) is not draft:
            first = written[draft.task.id].place.line
            message = f"the task at line {first} has the id '{draft.task.id}' too"
            raise (draft.place / "id").mistake(message, "Give each task its own.")
    counts: Counter[str] = Counter()
    listings: dict[str, list[BlobSource]] = defaultdict(list)
    for draft in drafts:
        if draft.task.id:
            draft.ids = [draft.task.id]
            continue
        prefix, width = _naming(draft)
        ends = (name.removeprefix(prefix) for name in written if name.startswith(prefix))
        taken = sorted({int(end) for end in ends if re.fullmatch("[0-9]+", end)})
        numbering = Numbering(prefix=prefix, width=width, first=counts[prefix], taken=taken)
        draft.given.numbering, draft.numbered_before = numbering, [*listings[prefix]]
        if isinstance(draft.items, BlobSource):
            listings[prefix].append(draft.items)
        else:
            count = 1 if draft.items is None else len(draft.items)
            counts[prefix] += count
            draft.ids = [] if draft.numbered_before else list(map(numbering.id_at, range(count)))
        if draft.items is not None:
            draft.given.name = "task-factory"
        else:
            draft.given.name = draft.ids[0] if draft.ids else prefix.strip("-_") or "task"


def _naming(draft: TaskDraft) -> tuple[str, int]:
    task, naming = draft.task, draft.job.autogenerated_task_id or schema.IdNaming()
    if not isinstance(task, schema.TaskSpecification):
        return f"merge-{naming.prefix}", naming.zfill_width
    naming = (task.task_factory and task.task_factory.autogenerated_task_id) or naming
    return naming.prefix, naming.zfill_width


def _link(tasks: list[TaskDraft]) -> None:
    """Find each task's dependencies. To depend on one task of a factory is to depend on all."""
    by_id = {name: draft for draft in tasks for name in draft.ids}
    by_number = {int(name): draft for name, draft in by_id.items() if name.isdecimal()}
    for draft in tasks:
        assert isinstance(draft.task, schema.TaskSpecification)
        for name in draft.task.depends_on:
            if name not in by_id:
                hint = suggest(name, by_id, "ids that are known before the run")
                raise (draft.place / "depends_on").mistake(f"the job has no task '{name}'", hint)
            draft.needs.append(by_id[name])
        if draft.task.depends_on_range is None:
            continue
        (first, last), place = draft.task.depends_on_range, draft.place / "depends_on_range"
        if first > last:
            raise place.mistake(f"the range from {first} to {last} is empty", "Swap its ends.")
        for number in range(first, last + 1):
            if number not in by_number:
                hint = "Each number of the range, both ends included, must be a task's id."
                raise place.mistake(f"the job has no task with the id {number}", hint)
            draft.needs.append(by_number[number])


def _tell_apart(drafts: list[TaskDraft]) -> None:
    """Number the copies of a task, since the second would otherwise take the first one's result."""
    copies: Counter[str] = Counter()
    for draft in drafts:
        seen = repr((draft.recipe, draft.given.image, sorted(draft.given.variables.items())))
        copies[seen] += 1
        draft.recipe.copy = copies[seen] if copies[seen] > 1 else 0
