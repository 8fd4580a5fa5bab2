"""A plan in the form that Kubeflow Pipelines runs: its `PipelineSpec` and `PlatformSpec`."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stepwell.backends.kubernetes.shapes import Json
from stepwell.integrations.exports.names import Names, input_names
from stepwell.integrations.exports.plan import Plan, Stage, task_command
from stepwell.integrations.exports.pods import Pod
from stepwell.integrations.exports.runtime.order import Role, parameter_key

_TYPES = {
    bool: "BOOLEAN",
    int: "NUMBER_INTEGER",
    float: "NUMBER_DOUBLE",
    str: "STRING",
    list: "LIST",
}
# The server fills this in only where it is the whole of an input, not in a command.
_RUN_ID = "{{$.pipeline_job_uuid}}"
_OUTPUT = "Output"
# The SDK's own spelling, which its local runner depends on.
_CHANNEL = "pipelinechannel--"
_LONGEST_NAME = 63


class PipelineSpec:
    def __init__(self, plan: Plan, warn: Callable[[str], None]) -> None:
        self._plan = plan
        inputs = input_names()
        self._inputs = inputs.of_all((each.name for each in plan.parameters), "parameter")
        self._labels, self._run, self._batch = map(inputs.new, ("labels", "run_id", "batch"))
        self._types = {self._inputs[each.name]: _TYPES[each.kind] for each in plan.parameters}
        self._types[self._labels] = "STRING"
        # Argo gets a task NAME-driver beside each.
        self._names = Names("-", _LONGEST_NAME, companions=["-driver"])
        self.tasks = self._names.of_all((stage.id for stage in plan.stages), "step")
        # A component with the pipeline's name would be loaded in place of the pipeline.
        self._keys = Names("-", _LONGEST_NAME)
        self._name = self._keys.new(plan.name, "pipeline")
        places = {stage.place.name: stage.place for stage in plan.stages}
        self._pods = {name: Pod(place, warn) for name, place in places.items()}
        self._last: dict[str, str] = {}  # the task with which each stage ends
        self._components: Json = {}
        self._executors: Json = {}
        self._configs: Json = {}

    def documents(self) -> list[object]:
        parameters = {name: {"parameterType": kind} for name, kind in self._types.items()}
        defaults = {self._inputs[each.name]: each.default for each in self._plan.parameters}
        for name, default in (defaults | {self._labels: ""}).items():
            if default is not None:
                parameters[name] |= {"defaultValue": default, "isOptional": True}  # type: ignore[dict-item]
        root = {"inputDefinitions": {"parameters": parameters}, "dag": {"tasks": self._root()}}
        spec = {
            "pipelineInfo": {"name": self._name},
            "root": root,
            "components": self._components,
            "deploymentSpec": {"executors": self._executors},
            "schemaVersion": "2.1.0",
            "sdkVersion": "kfp-2.15.0",
        }
        platform = {"platforms": {"kubernetes": {"deploymentSpec": {"executors": self._configs}}}}
        return [spec, platform] if self._configs else [spec]

    def _root(self) -> Json:
        tasks: Json = {}
        for stage in self._plan.stages:
            if not stage.part.node.on_exit:
                tasks |= self._tasks_of(stage)
        # The server keeps one exit task for a group, so each goes around all before it.
        for stage in (stage for stage in self._plan.stages if stage.part.node.on_exit):
            name = self.tasks[stage.id]
            task = self._container(stage, name, "whole")
            if tasks:
                group = self._names.new(f"before-{name}")
                tasks = {group: self._group(group, tasks)}
                task["dependentTasks"] = [group]
                task["triggerPolicy"] = {"strategy": "ALL_UPSTREAM_TASKS_COMPLETED"}
            tasks[name] = task
        return tasks

    def _tasks_of(self, stage: Stage) -> Json:
        name, needs = self.tasks[stage.id], [self._last[each] for each in stage.part.needs]
        if stage.part.node.kind != "map":
            self._last[stage.id] = name
            return {name: _after(self._container(stage, name, "whole"), needs)}
        split, loop, gather = (
            self._names.new(f"{name}-{e}") for e in ("split", "batches", "gather")
        )
        self._last[stage.id] = gather
        items = f"{_CHANNEL}{split}-{_OUTPUT}"
        item = f"{items}-loop-item"
        batch = self._container(stage, name, "batch")
        batch["inputs"]["parameters"][self._batch] = {"componentInputParameter": item}
        batches = self._group(loop, {name: batch}, {items: "LIST", item: "NUMBER_INTEGER"})
        produced = {"producerTask": split, "outputParameterKey": _OUTPUT}
        batches["inputs"]["parameters"][items] = {"taskOutputParameter": produced}
        batches["parameterIterator"] = {"items": {"inputParameter": items}, "itemInput": item}
        limits = stage.part.node.options.max_parallel, stage.order.max_parallel
        if limit := min(filter(None, limits), default=0):
            batches["iteratorPolicy"] = {"parallelismLimit": limit}
        return {
            split: _after(self._container(stage, split, "split"), needs),
            loop: _after(batches, [split]),
            gather: _after(self._container(stage, gather, "gather"), [loop]),
        }

    def _group(self, name: str, tasks: Json, more: dict[str, str] | None = None) -> Json:
        return self._task(name, self._keys.new(name), {"dag": {"tasks": tasks}}, more or {})

    def _task(self, title: str, key: str, component: Json, more: dict[str, str]) -> Json:
        types = {name: {"parameterType": kind} for name, kind in (self._types | more).items()}
        self._components[f"comp-{key}"] = component | {"inputDefinitions": {"parameters": types}}
        return {
            "taskInfo": {"name": title},
            "componentRef": {"name": f"comp-{key}"},
            "cachingOptions": {"enableCache": False},
            "inputs": {"parameters": {n: {"componentInputParameter": n} for n in self._types}},
        }

    def _container(self, stage: Stage, name: str, role: Role) -> Json:
        key, pod = self._keys.new(name), self._pods[stage.place.name]
        runs_steps = role in ("whole", "batch")
        component: Json = {"executorLabel": f"exec-{key}"}
        more = {self._run: "STRING"}
        given = {"run": self._run, "labels": self._labels}
        given |= {parameter_key(each): known_as for each, known_as in self._inputs.items()}
        words = replace(stage.order, role=role, secrets=pod.secret_folders).words()
        if role == "batch":
            more[self._batch], given["batch"] = "NUMBER_INTEGER", self._batch
        words += (f"{k}={{{{$.inputs.parameters['{each}']}}}}" for k, each in given.items())
        if role == "split":
            component["outputDefinitions"] = {"parameters": {_OUTPUT: {"parameterType": "LIST"}}}
            words.append(f"output={{{{$.outputs.parameters['{_OUTPUT}'].output_file}}}}")
        resources, config = (pod.resources, pod.config) if runs_steps else pod.without_gpus()
        container = {
            "image": stage.place.image,
            "command": task_command(stage.place),
            "args": words,
            "env": [{"name": variable, "value": text} for variable, text in stage.env.items()],
            "resources": resources,
        }
        self._executors[f"exec-{key}"] = {"container": {k: v for k, v in container.items() if v}}
        if config:
            self._configs[f"exec-{key}"] = config
        # Older servers find a task's output by its display name.
        task = self._task(stage.id if runs_steps else name, key, component, more)
        task["inputs"]["parameters"][self._run] = {"runtimeValue": {"constant": _RUN_ID}}
        return task


def _after(task: Json, needs: Sequence[str]) -> Json:
    return task | {"dependentTasks": list(needs)} if needs else task
