"""Shell steps."""

import os
import re
from collections.abc import Iterable, Mapping
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, Unpack, cast

from stepwell.authoring.actions import Action, DeclaredCode
from stepwell.authoring.callsite import mistake
from stepwell.authoring.context import Container, TaskScope, current_task
from stepwell.authoring.data import Data, Dir
from stepwell.authoring.step import Step, StepOptions, step
from stepwell.model.errors import StepwellError

_KILLED = 137
_FACTS = ("run_id", "step_id", "step_name", "experiment", "status", "output_url")


class CommandFailed(StepwellError):
    """A command ended with a status other than zero."""


def label_variable(label: str) -> str:
    return "STEPWELL_LABEL_" + re.sub(r"[^A-Za-z0-9]", "_", label).upper()


def identity_variables(facts: Mapping[str, str], labels: Mapping[str, str]) -> dict[str, str]:
    """The variables that tell a command about its run, and count if it names them."""
    variables = {f"STEPWELL_{name.upper()}": facts[name] for name in _FACTS}
    return variables | {label_variable(label): value for label, value in labels.items()}


def is_identity_variable(name: str) -> bool:
    return name.startswith("STEPWELL_LABEL_") or name in {f"STEPWELL_{f.upper()}" for f in _FACTS}


def _run_variables(scope: TaskScope) -> dict[str, str]:
    return {
        **identity_variables({**scope.facts, "output_url": scope.output_url()}, scope.labels),
        "STEPWELL_ATTEMPT": str(scope.attempt),
        "STEPWELL_OUTPUT_DIR": str(scope.folder("out")),
        "STEPWELL_CHECKPOINT_DIR": str(scope.folder("checkpoint")),
    }


def _word(value: object) -> str:
    return os.path.abspath(value) if isinstance(value, os.PathLike) else str(value)


def _spelt(text: str) -> str:
    """Text that the locale's encoding can't spell goes to the command as UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text


def _read_only(path: str) -> str:
    """As fields of CSV, since a path may hold the colons and commas that separate the options."""
    quoted = path.replace('"', '""')
    return f'type=bind,"source={quoted}","target={quoted}",readonly'


def _container(
    container: Container, root: str, values: Iterable[Any], variables: Iterable[str]
) -> list[str]:
    """The project and our own folders are mounted already, and data elsewhere is added."""
    entries = [e for v in values for e in (v if isinstance(v, list | tuple) else [v])]
    paths = {_word(entry) for entry in entries if isinstance(entry, Data)}
    outside = sorted(path for path in paths if not Path(path).is_relative_to(root))
    mounts = [word for path in outside for word in ("--mount", _read_only(path))]
    passed = [name for name in variables if name not in ("PATH", "HOME")]
    named = (word for name in passed for word in ("--env", name))
    folder = [] if os.getcwd() == root else [f"--workdir={os.getcwd()}"]  # after a chdir
    return [*container.start, *folder, *mounts, *named, container.image]


def _list_file(name: str, entries: Any, folder: Path) -> str:
    lines = [_word(entry) for entry in entries]
    if broken := [line for line in lines if "\n" in line]:
        raise StepwellError(
            f"{{{name}}} is written one entry a line, and {broken[0]!r} has a line break",
            "Rename it, or map the command over the entries.",
        )
    path = folder / name
    path.write_bytes(b"".join(os.fsencode(line) + b"\n" for line in lines))
    return str(path)


def check_status(status: int, scope: TaskScope) -> None:
    if scope.container and status == _KILLED and "memory" in scope.resources:
        raise MemoryError("the command ran out of memory, and its container was killed")
    if status < 0:
        raise CommandFailed(f"the command was ended by signal {-status}")
    if status:
        raise CommandFailed(f"the command exited with status {status}")


class Command(Action):
    """The function of a shell step."""

    def __init__(self, template: str, name: str) -> None:
        from stepwell.authoring.template import compile_template

        self.template = template
        self.script = compile_template(template)
        self.code = DeclaredCode(name, self.script.text, template)
        self.inherited_variables = self.script.variables
        self.__name__ = name
        names = [name for name in self.script.placeholders if name != "out"]
        try:
            parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        except ValueError:
            from keyword import iskeyword

            reserved = next(filter(iskeyword, names))
            raise mistake(
                f"{{{reserved}}} can't be a placeholder, as it is a Python keyword",
                "Give it another name, such as {source}.",
            ) from None
        self.__signature__ = Signature(parameters, return_annotation=Dir)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        import subprocess

        scope = current_task()
        values = {**self.__signature__.bind(*args, **kwargs).arguments, "out": scope.folder("out")}
        words = [
            _list_file(name, values[name], scope.folder("lists"))
            if isinstance(values[name], list | tuple)
            else _word(values[name])
            for name in self.script.placeholders
        ]
        shell = ["/bin/sh", "-c", self.script.text, self.__name__, *words]
        own = _run_variables(scope)
        if scope.container:
            named = [name for name in self.script.variables if name in os.environ]
            shell = [
                *_container(scope.container, scope.root, values.values(), [*own, *named]),
                *shell,
            ]
        env = {**os.environ, **{name: _spelt(text) for name, text in own.items()}}
        # After Ctrl-C, `subprocess.run` would kill a program that is still saving its work.
        status = subprocess.Popen(list(map(_spelt, shell)), env=env).wait()
        check_status(status, scope)
        return Dir(scope.folder("out"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Command, (self.template, self.__name__)


def command(template: str, **options: Unpack[StepOptions]) -> Step[..., Dir]:
    """A shell step. Its `{placeholders}` are its parameters, and its result is the folder `{out}`.

    Each value becomes one word. A list becomes the path of a file with one entry a line.
    The step fails if any line, or any program of a pipe, fails.
    """
    if not isinstance(template, str) or not template.strip():
        raise mistake(
            f"sw.command needs a line of shell, not {template!r}",
            'For example: sw.command("sort {source} > {out}/sorted.txt", name="sort").',
        )
    program = re.search(r"[\w.-]+", template.split()[0].rpartition("/")[2])
    name = options.get("name") or (program.group() if program else "command")
    return cast("Step[..., Dir]", step(Command(template, name), **options))
