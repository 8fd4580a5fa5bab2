"""Errors in the user's code before anything runs: the line and the cause, with no traceback."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell.fingerprint.project import Project
from stepwell.model.errors import StepwellError, UsageError
from stepwell.model.names import suggest


def _users_line(error: BaseException, project: Project) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno or 1}"
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if project.is_project_file(frame.f_code.co_filename)
        and os.path.isabs(frame.f_code.co_filename)
    ]
    return places[-1] if places else ""


def _hint(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return 'Put code that is meant for a script under `if __name__ == "__main__":`.'
    if isinstance(error, ModuleNotFoundError):
        return "Install it in the environment that Stepwell runs in, or correct the name."
    if isinstance(error, RecursionError):
        return "A pipeline that calls itself needs an end, and usually @sw.pipeline(dynamic=True)."
    if isinstance(error, NameError) and error.name:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        guess = suggest(error.name, [*frame.f_locals, *frame.f_globals], "names")
        return guess.partition("The names")[0].strip()
    if isinstance(error, ValueError) and "values to unpack" in str(error):
        return "Unpack as many values as the step's return annotation has."
    return ""


@contextmanager
def users_mistakes(project: Project, doing: str) -> Iterator[None]:
    try:
        yield
    except StepwellError as error:
        raise type(error)(
            error.message, error.hint, error.where or _users_line(error, project)
        ) from None
    except (Exception, SystemExit) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error)
        message = f"{type(error).__name__}: {cause} (while {doing})"
        raise UsageError(message, _hint(error), _users_line(error, project)) from error
