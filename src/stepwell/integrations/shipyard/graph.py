"""A job file as a pipeline."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from stepwell.authoring.callsite import standing_for
from stepwell.authoring.data import Dir, File
from stepwell.authoring.pipeline import Pipeline, on_exit
from stepwell.authoring.step import Step
from stepwell.backends.local.machine import usable_gpus
from stepwell.backends.registry import LOCAL
from stepwell.config.settings import Settings
from stepwell.fingerprint.files import FileDigests
from stepwell.integrations.shipyard import volumes
from stepwell.integrations.shipyard.drafts import Draft, Setup
from stepwell.integrations.shipyard.jobs import drafts_of
from stepwell.integrations.shipyard.reading import read_jobs, remarks_on
from stepwell.integrations.shipyard.recipe import Mount
from stepwell.integrations.shipyard.task import UPSTREAM, ShipyardTask
from stepwell.integrations.shipyard.transfers import Source
from stepwell.jobs.targets import place_of
from stepwell.model.names import StepIds, did_you_mean
from stepwell.model.options import Options
from stepwell.store.trees import digest_of


def pipeline_of(path: Path, only: str, settings: Settings) -> Pipeline[..., Any]:
    """`only` names one of the file's jobs, if it isn't empty."""
    say = partial(print, file=sys.stderr)
    jobs = read_jobs(path, only, say)
    setup, ids = Setup(settings), StepIds()
    drafts: list[Draft] = []
    for job, place in jobs:
        if any(draft.job.id == job.id for draft in drafts):
            raise (place / "id").mistake(f"two jobs have the id '{job.id}'", "Rename one.")
        drafts += drafts_of(job, place, setup)
    has_several = len(jobs[0][1].document.parsed["job_specifications"]) > 1
    for draft in drafts:
        draft.given.name = ids.next(f"{draft.job.id}." * has_several + draft.given.name)
    _link_task_files(drafts)
    ordered = _in_order(drafts)
    for job, _ in jobs if setup.section.cache else ():
        name = os.path.relpath(path, settings.root), job.id
        _follow_volumes([draft for draft in drafts if draft.job is job], name, settings)
    for notice in dict.fromkeys(_notices(drafts, setup)):
        say(notice)

    def body() -> None:
        results: dict[Draft, object] = {}
        for draft in ordered:
            with standing_for(draft.place.where):
                results[draft] = _call(draft, results, setup)

    with standing_for(str(path)):
        return Pipeline(body, Options(jobs[0][0].id if len(jobs) == 1 else path.stem))


def _link_task_files(drafts: list[Draft]) -> None:
    """`input_data` from `azure_batch`."""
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
                draft.arguments[argument] = source


def _in_order(drafts: list[Draft]) -> list[Draft]:
    sorter: TopologicalSorter[Draft] = TopologicalSorter(dict.fromkeys(drafts, ()))
    for draft in drafts:
        taken = (value for value in draft.arguments.values() if isinstance(value, Draft))
        sorter.add(draft, *draft.needs, *taken)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        cycle: list[Draft] = error.args[1][::-1]
        raise (cycle[0].place / "depends_on").mistake(
            f"tasks depend on each other: {' needs '.join(each.given.name for each in cycle)}",
            "Take one of the dependencies out.",
        ) from None


def _host_mounts(draft: Draft) -> Iterator[Mount]:
    return (mount for mount in draft.recipe.mounts if draft.in_container and mount.is_of_the_host)


def _follow_volumes(drafts: list[Draft], job: object, settings: Settings) -> None:
    """Make what is in the volumes count. What another job left there is an input of this one."""
    local = place_of(settings).local
    writable = (m.host_path for d in drafts for m in _host_mounts(d) if not m.is_read_only)
    ledgers = {path: str(local / "volumes" / digest_of(job, path)) for path in writable}
    index = local / f"volumes-{os.uname().nodename}.sqlite"
    with closing(FileDigests(index if local.is_dir() else None)) as digests:
        inputs = {path: volumes.inputs_digest(path, ledgers[path], digests) for path in ledgers}
    for draft in drafts:
        # A task outside a container may write to any of them, for a container to read.
        if not draft.in_container and draft.target.backend == LOCAL:
            draft.given.ledgers = ledgers
        for mount in _host_mounts(draft):
            path, argument = mount.host_path, f"data_volumes[{mount.container_path}]"
            if not mount.is_read_only:
                draft.arguments[argument] = inputs[path]
                draft.given.ledgers[path] = ledgers[path]
            elif os.path.isdir(path) or os.path.isfile(path):
                draft.arguments[argument] = Dir(path) if os.path.isdir(path) else File(path)


def _notices(drafts: list[Draft], setup: Setup) -> Iterator[str]:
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


def _call(draft: Draft, results: dict[Draft, object], setup: Setup) -> object:
    def traced(value: object) -> object:
        if isinstance(value, Source):
            return value.selection("folder")
        return results[value] if isinstance(value, Draft) else value

    arguments = {name: traced(value) for name, value in draft.arguments.items()}
    arguments |= {f"{UPSTREAM}[{each.given.name}]": results[each] for each in draft.needs}
    options = {**draft.options, "name": draft.given.name, "tags": [draft.job.id]}
    options["cache"] = setup.section.cache or None
    if draft.numbered_before:
        arguments["numbered_before"] = [each.selection("count") for each in draft.numbered_before]
        options["ignore"] = ["numbered_before"]
    items: Any = draft.items.selection("files") if isinstance(draft.items, Source) else draft.items
    if draft.satisfies:
        # Only a map may have failures and still let the steps after it run.
        options["allow_failures"], items = 1.0, [[]] if items is None else items
    step: Step[..., object] = Step(
        ShipyardTask(draft.recipe, draft.given), Options().changed(options)
    )
    if draft.is_last:
        on_exit(step, None, **arguments)
        return None
    return step(None, **arguments) if items is None else step.map(items, **arguments)
