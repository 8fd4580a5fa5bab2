"""Putting a batch's work where a job can get it."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from stepwell.fingerprint.values.names import main_name
from stepwell.jobs.mailbox import JobSpec, JobTask, ShippedCode
from stepwell.jobs.path_data import with_path_data
from stepwell.jobs.porting import InputUploader
from stepwell.jobs.screening import SecretCheck
from stepwell.jobs.targets import ComputeTarget
from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.records import CodeDescription, StoredFile
from stepwell.model.values import HELD, Value
from stepwell.reuse.code import Code
from stepwell.reuse.tasks import Task
from stepwell.runner.session import Session


def _shipped(code: Code) -> ShippedCode:
    sources = serial.loads(code.description, CodeDescription).sources
    modules, covered = sorted(code.modules), sorted(code.covered)
    return ShippedCode(code.parts, sources, modules, covered, sorted(code.uncheckable))


class Packager:
    def __init__(self, session: Session, site: ComputeTarget) -> None:
        self._session = session
        self._store = session.store
        self._site = site
        self._in_place = site.backend is not None and site.backend.in_place
        self._screen = SecretCheck()
        self._porter = InputUploader(session, self._is_at_hand)

    def package(
        self, batches: Sequence[Sequence[Task]], attempts: Mapping[int, int]
    ) -> tuple[JobSpec, list[list[JobTask]]]:
        session, site = self._session, self._site
        call, program = batches[0][0].call, session.traced.program
        node, root = call.node, program.root
        tasks = [task for batch in batches for task in batch]
        codes = {code: n for n, code in enumerate(dict.fromkeys(task.code for task in tasks))}
        item_name = next(iter(node.arguments), "")
        values = [*call.fixed.values(), *(task.item for task in tasks if task.item)]
        self._porter.upload(values)
        callee = program.portable(node.callee, session.kit.book, codes, site.target.env)
        # The changes of dynamic pipelines are in what is carried, as far as the step needs them.
        callee = replace(callee, changes=())
        self._screen.check(
            callee.pickled + callee.carried, f"a global or a closure of '{node.name}'"
        )
        entry = program.entry and (program.entry[0], os.path.relpath(program.entry[1], root))
        spec = JobSpec(
            node=replace(node, callee=callee, arguments=dict.fromkeys(node.arguments, Value(""))),
            fixed={name: self._portable(name, value) for name, value in call.fixed.items()},
            facts=call.facts,
            labels=session.labels,
            metrics={step: dict(metrics) for step, metrics in call.metrics().items()},
            folder=call.folder,
            forced=call.forced,
            resumed=call.resumed,
            image=call.vantage.image,
            resources=site.target.resources(),
            grace=float(site.target.grace),
            observe=session.traced.settings.observe,
            codes=list(map(_shipped, codes)),
            expects_same_code=call.vantage.same_globals,
            root=str(root),
            files=None if self._in_place else self._files(values),
            path=self._import_path(),
            entry=entry,
            script=main_name(),
        )

        def job_task(task: Task) -> JobTask:
            item = task.item and self._portable(item_name, task.item)
            attempt, code = attempts[task.index], codes[task.code]
            return JobTask(task.index, attempt, item, code, task.repeat, task.stream)

        return spec, [list(map(job_task, batch)) for batch in batches]

    def _files(self, arguments: list[Value]) -> list[StoredFile]:
        shipped, root = self._site.shipment().upload(self._store), self._session.root
        return with_path_data(shipped, arguments, root, self._store, self._porter.upload)

    def _import_path(self) -> list[str]:
        project = self._session.traced.project
        # A link in the project keeps its name, since it is shipped under that.
        named = (Path(os.path.abspath(entry)) for entry in sys.path)
        folders = (each if each.is_relative_to(project.root) else each.resolve() for each in named)
        return [
            os.path.relpath(folder, project.root)
            if folder.is_relative_to(project.root)
            else str(folder)
            for folder in dict.fromkeys(folders)
            if folder.is_dir()
            and project.is_project_file(str(folder / "module.py"))
            and (folder.is_relative_to(project.root) or not self._site.has_image)
        ]

    def _is_at_hand(self, path: Path) -> bool:
        in_sight = not self._site.has_image or path.is_relative_to(self._session.root)
        return self._in_place and in_sight

    def _portable(self, name: str, value: Value) -> Value:
        for part in value.walk():
            if part.codec == HELD:
                raise UsageError(
                    f"the argument '{name}' can't be sent to '{self._site.name}': "
                    f"{part.unhashable}",
                    "Make it inside the step, and pass only its settings.",
                )
            self._screen.check(part.text.encode() or part.blob, f"the argument '{name}'")
        return self._porter.portable(value)
