"""A small format, written as another package would write one. See test_a_new_format.py."""

from pathlib import Path

from msgspec import Struct

import stepwell as sw
from stepwell.integrations.frontend.commands import TemplateCommand
from stepwell.integrations.frontend.files import read_file, refuse, written_keys
from stepwell.integrations.frontend.graph import (
    NamedTask,
    PipelineInput,
    TaskResult,
    build_pipeline,
)
from stepwell.integrations.frontend.quoting import split_template
from stepwell.loading.formats import FormatOption, PipelineFormat


class Section(Struct):
    retries: int = 0


class Task(Struct):
    run: str
    inputs: dict[str, str] = {}
    outputs: list[str] = []
    env: dict[str, str] = {}
    image: str = ""
    after: list[str] = []
    spark: bool = False


class TaskFile(Struct):
    steps: dict[str, Task]
    params: dict[str, str] = {}


def argument(text):
    kind, _, name = text.partition(":")
    if kind == "step":
        return TaskResult(*name.split("."))
    return sw.File(Path(name)) if kind == "file" else PipelineInput(name)


class StepsFormat(PipelineFormat):
    suffixes = (".yaml",)
    signature = r"(?m)^steps:"
    options = (FormatOption(("--without",), "STEP", "leave a step out."),)

    def load(self, path, pipeline, settings, params):
        file, top = read_file(path, TaskFile)
        keys = written_keys(file, top)
        refuse([(key, "use a command") for key, _ in keys if key.name == "spark"])
        options = {"retries": (settings.sections.get("steps") or Section()).retries}
        tasks = []
        for name, task in file.steps.items():
            place = top / "steps" / name
            template = split_template(task.run, r"<<(\w+)>>")
            command = TemplateCommand(
                place, template, task.inputs, task.outputs, task.env, task.image
            )
            arguments = {key: argument(text) for key, text in task.inputs.items()}
            if name not in self.given.get("without", ()):
                tasks.append(NamedTask(name, place, command, arguments, task.after, options))
        return build_pipeline(path.stem, path, tasks, settings, file.params, "after")
