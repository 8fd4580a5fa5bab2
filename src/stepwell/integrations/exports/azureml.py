"""A plan as a pipeline job of Azure ML, and its SDK."""

import logging
import math
import shlex
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stepwell.backends.azure.ml.environments import parse_environment
from stepwell.backends.azure.ml.target import AzureMlTarget
from stepwell.backends.azure.ml.workspace import open_client
from stepwell.backends.azure.pinning import pin
from stepwell.backends.azure.sdk import Connection, Json, translated
from stepwell.integrations.exports.names import Names, input_names
from stepwell.integrations.exports.parameters import Parameter
from stepwell.integrations.exports.places import Place
from stepwell.integrations.exports.plan import Plan, Platform, Stage, Submitted, task_command
from stepwell.integrations.exports.runtime.order import EMPTY, REQUIRED, parameter_key
from stepwell.model.errors import StepwellError, UsageError

_SCHEMA = "https://azuremlschemas.azureedge.net/latest/pipelineJob.schema.json"
_LONGEST_NAME = 255
_SERVERLESS = "serverless"


class AzureMl(Platform):
    title = "Azure ML"
    extra = "azure"
    modules = ("azure.ai.ml",)
    has_environments = True

    def pin(self, image: str) -> str | None:
        with closing(Connection()) as connection:
            try:
                return pin(image, connection)
            except StepwellError:
                return None

    def documents(self, plan: Plan) -> list[object]:
        for place in {stage.place.name: stage.place for stage in plan.stages}.values():
            if not isinstance(place.target, AzureMlTarget):
                self._warn(f"'{place.name}' has no `cluster_name`, so it gets the default compute")
            if place.environment and not parse_environment(place.environment)[1]:
                self._warn(
                    f"the environment {place.environment} has no version, so results are keyed "
                    "on its name, and may outlive a change to it. Write it as NAME:VERSION."
                )
        return [_PipelineJob(plan).document()]

    def validate(self, file: Path) -> None:
        self._load(file)

    def submit(self, file: Path, plan: Plan, host: str | None) -> Submitted:
        targets = (plan.default, *(stage.place.target for stage in plan.stages))
        found = (each for each in targets if isinstance(each, AzureMlTarget))
        target = next(found, AzureMlTarget(cluster_name=_SERVERLESS))
        with open_client(target, plan.root) as client, translated(self.title):
            job = client.jobs.create_or_update(self._load(file))
        return Submitted(job.name, job.studio_url or "")

    def _load(self, file: Path) -> Any:
        from azure.ai.ml import load_job
        from azure.ai.ml.exceptions import MlException
        from marshmallow import ValidationError

        logging.getLogger("azure.ai.ml").setLevel(logging.ERROR)  # it has a handler of its own
        try:
            return load_job(file)
        except (MlException, ValidationError) as error:
            raise UsageError(f"the SDK of {self.title} refuses the pipeline: {error}") from error


class _PipelineJob:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._input_names = input_names()
        self._inputs = self._input_names.of_all((p.name for p in plan.parameters), "parameter")
        self._labels, self._done = map(self._input_names.new, ("labels", "done"))
        self._jobs = Names("_", _LONGEST_NAME, "[a-z_][a-z0-9_]*").of_all(
            (each.id for each in plan.stages), "step"
        )
        self._after = {k: self._input_names.new(f"after_{job}") for k, job in self._jobs.items()}
        steps = [stage for stage in plan.stages if not stage.part.node.on_exit]
        used = {name for stage in steps for name in stage.part.needs}
        last = [stage.id for stage in steps if stage.id not in used]
        self._needs = {s.id: last if s.part.node.on_exit else s.part.needs for s in plan.stages}
        self._awaited = {name for needs in self._needs.values() for name in needs}
        self._has_exits = len(steps) < len(plan.stages)

    def document(self) -> Json:
        plan = self._plan
        return {
            "$schema": _SCHEMA,
            "type": "pipeline",
            "display_name": plan.name,
            "experiment_name": _experiment(plan.experiment),
            "settings": {
                "default_compute": _compute(plan.default) or _SERVERLESS,
                "force_rerun": True,
                "continue_on_step_failure": True,
            },
            "inputs": {self._inputs[each.name]: _input(each) for each in plan.parameters}
            | {self._labels: "{}"},
            "jobs": {self._jobs[stage.id]: self._job(stage) for stage in plan.stages},
        }

    def _job(self, stage: Stage) -> Json:
        place, seconds = stage.place, getattr(stage.place.target, "time", None)
        passed = [*self._inputs.values(), self._labels]
        inputs = {name: _bound(f"parent.inputs.{name}") for name in passed}
        # Only data can order jobs, so each leaves a folder for those that follow it.
        for name in self._needs[stage.id]:
            inputs[self._after[name]] = _bound(
                f"parent.jobs.{self._jobs[name]}.outputs.{self._done}"
            )
        job = {
            "type": "command",
            "display_name": stage.id,
            "compute": _compute(place.target),
            "environment": _environment(place),
            "environment_variables": stage.env,
            "limits": seconds and {"timeout": math.ceil(seconds)},
            "inputs": inputs,
            "outputs": stage.id in self._awaited and {self._done: {"type": "uri_folder"}},
            "command": self._command(stage),
        }
        return {key: value for key, value in job.items() if value}

    def _command(self, stage: Stage) -> str:
        """Inputs are pasted into the command, so they stand where a shell reads nothing."""
        mark = f"END_OF_VALUE_{stage.order.shape}"
        order = replace(stage.order, end_mark=mark)
        if self._has_exits:
            order.on_failure = "answer" if stage.part.node.on_exit else "defer"
        given = {parameter_key(name): _bound(f"inputs.{n}") for name, n in self._inputs.items()}
        given["labels"] = _bound(f"inputs.{self._labels}")
        words = shlex.join([*task_command(stage.place), *order.words()])
        words += ' "run=$AZUREML_ROOT_RUN_ID"'
        if stage.id in self._awaited:
            words += f' "output={_bound(f"outputs.{self._done}")}/done.json"'
        values = "".join(f"{key}={text}\n{mark}\n" for key, text in given.items())
        return f"{words} <<'ALL_{mark}'\n{values}ALL_{mark}\n"


def _bound(source: str) -> str:
    return "${{" + source + "}}"


def _input(parameter: Parameter) -> object:
    if parameter.default is None:
        return REQUIRED
    return parameter.default if parameter.kind in (bool, int, float) else parameter.text or EMPTY


def _compute(target: object) -> str:
    return f"azureml:{target.cluster_name}" if isinstance(target, AzureMlTarget) else ""


def _environment(place: Place) -> object:
    if place.image:
        return {"image": place.image}
    name, version = parse_environment(place.environment)
    return f"azureml:{name}:{version}" if version else f"azureml:{name}@latest"


def _experiment(name: str) -> str:
    return Names("-", _LONGEST_NAME, "[A-Za-z0-9][A-Za-z0-9_-]*").new(name, "experiment")
