"""This is the driver's side of `stepwell exec`: the pipeline of one step, and its display."""

import os
import re
import shlex
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from stepwell.authoring.pipeline import Pipeline
from stepwell.authoring.step import Step
from stepwell.config.settings import DEFAULT_TARGET, Settings
from stepwell.config.targets import Target
from stepwell.integrations.commands.action import WatchedCommand
from stepwell.integrations.commands.output import replay
from stepwell.integrations.commands.standard_input import StandardInput
from stepwell.loading.program import Program
from stepwell.loading.request import RunRequest, literal_or_text, shown_param
from stepwell.model.options import Options
from stepwell.model.records import EXEC, RunRecord, StepRecord
from stepwell.model.secrecy import declare_named
from stepwell.model.units import format_seconds
from stepwell.reports import text
from stepwell.reports.progress import Progress
from stepwell.reports.runs import Run
from stepwell.runner.run import drive, opened
from stepwell.runner.traced import trace

_SCRIPT = r"(?i).+\.(py|sh|bash|r|jl|js|pl|rb|sql|ipynb)"
_FLAG = r"--?[A-Za-z][\w.-]*"


class CommandRun(NamedTuple):
    run: Run
    status: int | None  # The command ended with this, or with minus a signal. None says it didn't.


class _CommandProgress(Progress):
    """This says in a line or two what becomes of a command, which speaks for itself."""

    @contextmanager
    def showing(self, run: RunRecord) -> Iterator[None]:
        yield

    def step(self, step: StepRecord) -> None:
        if step.status == "running":
            self.notice(f"{step.id} runs: {text.reasons_line(step.reasons)}")

    def output(self, label: str, data: bytes) -> None:
        pass

    def conclude(self, run: RunRecord, steps: Sequence[StepRecord]) -> None:
        for step in steps:
            for note in step.notes:
                say = self.warn if "may not have finished" in note else self.notice
                if not note.startswith("It ran only because of"):  # Its remedy is for steps.
                    say(note.replace("list it in untracked=[...]", "give it to --untracked"))

    def _write(self, lines: str) -> None:
        super()._write(f"stepwell: {lines}")


def _name_and_rest(words: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Name a command after its script, its module or its program, and give what follows that."""
    for position, word in enumerate(words):
        if position and words[position - 1] == "-m" and "python" in words[0]:
            return word, words[position + 1 :]
        is_plain = not any(each.startswith("--") for each in words[:position])
        if is_plain and re.fullmatch(_SCRIPT, word) and os.path.isfile(word):
            return os.path.basename(word).rpartition(".")[0], words[position + 1 :]
    return os.path.basename(words[0].rstrip("/")).strip() or "command", words[1:]


def _parameters(words: Sequence[str]) -> dict[str, object]:
    """Read `--rate 0.1`, `--rate=0.1` and `rate=0.1` as parameters, which only reports use."""
    found: dict[str, Any] = {}
    flag, others = "", []
    for word in words:
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(rf"{_FLAG}|\+*[A-Za-z_][\w.]*", name):
            flag, found[name.lstrip("-+")] = "", _plain(value)
        elif re.fullmatch(_FLAG, word):
            flag = word.lstrip("-")
            found[flag] = True
        elif flag:
            found[flag], flag = _plain(word), ""
        else:
            others.append(word)
    return found | ({"arguments": shlex.join(others)} if others else {})


def _plain(word: str) -> object:
    with suppress(ValueError):
        return literal_or_text(word)
    return word


def run_command(
    words: Sequence[str], settings: Settings, request: RunRequest, options: Options, quiet: bool
) -> CommandRun:
    """Run a command in the current folder, or leave its files and output as it would."""
    name, rest = _name_and_rest(words)
    params, root = _parameters(rest), settings.root
    declare_named({"command": shlex.join(words), "words": list(words), **params})
    # A task has the root for both, and the shell's own spelling of the folder may matter.
    variables = {"PWD": os.environ.get("PWD", request.folder)}
    shared = re.search(r"--jobserver-\w+=(\d+),(\d+)", os.environ.get("MAKEFLAGS", ""))
    numbers = map(int, shared.groups() if shared else ())
    jobserver = [each for each in numbers if Path(f"/dev/fd/{each}").is_fifo()]
    ours, theirs = socket.socketpair()
    theirs.set_inheritable(True)
    action = WatchedCommand(name, theirs.fileno(), variables, jobserver)
    step: Step[..., None] = Step(action, options._replace(name=name))
    folder = os.path.relpath(request.folder, root)
    pipeline = Pipeline(lambda: step(shlex.join(words), folder), Options(EXEC))
    settings = settings._replace(compute={DEFAULT_TARGET: Target()}, known_tags=frozenset())
    request = replace(request, experiment=request.experiment or name)
    progress = _CommandProgress(quiet)
    os.chdir(root)
    with ours, theirs, trace(pipeline, Program(root), settings, request) as traced:
        traced = replace(traced, params={n: shown_param(n, each) for n, each in params.items()})
        with opened(traced, progress, interactive=False) as (walk, executor), ExitStack() as stack:
            spool = stack.enter_context(tempfile.TemporaryFile("a+b")).fileno()
            action.input = StandardInput(0, spool)
            socket.send_fds(ours, [b"+"], [0, spool, 1, 2])
            done = drive(walk, executor, progress)
            record = done.steps[0]._record
            if record.status == "reused":
                _stand_in(done, record, progress, root)
                return CommandRun(done, 0)
        try:
            status = int(ours.recv(16, socket.MSG_DONTWAIT))
        except BlockingIOError:
            status = None
    _conclude(done, record, status, progress)
    return CommandRun(done, status)


def _stand_in(done: Run, record: StepRecord, progress: Progress, root: Path) -> None:
    """Do what is left to do for a command that is reused, whose files are back."""
    # Otherwise make would find its target too old in every call.
    for file in done._store.journals.written(record) if "MAKELEVEL" in os.environ else ():
        with suppress(OSError):
            os.utime(root / file.path)
    with suppress(BrokenPipeError):  # Its reader has had enough, as `head` does.
        replay(done._store, record.files)
    saved = format_seconds(record.saved_seconds)
    progress.notice(f"{record.id} is reused from run {record.origin}, which saves {saved}")


def _conclude(done: Run, record: StepRecord, status: int | None, progress: Progress) -> None:
    """Say how the run has ended. A command that fails has said why itself."""
    failure = record.failure or done._record.failure
    if failure and (status is None or not failure.message.startswith("the command exited")):
        progress.warn(f"{failure.message}. {failure.hint}".strip())
    progress.notice(f"{record.id} {record.status}, as run {done.id}")
