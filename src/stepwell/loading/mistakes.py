"""Errors in the user's code before anything runs: the line and the cause, with no traceback."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell.authoring.control import Skip
from stepwell.fingerprint.project import Project
from stepwell.model.errors import StepwellError, UsageError
from stepwell.model.names import did_you_mean
from stepwell.reuse.left_behind import LeftBehind

# By the error's class, and words in its message.
_HINTS: list[tuple[type[BaseException], str, str]] = [
    (SystemExit, "", 'Put code that is meant for a script under `if __name__ == "__main__":`.'),
    (ModuleNotFoundError, "", "Install it in Stepwell's environment, or correct the name."),
    (RecursionError, "", "A pipeline that calls itself needs an end, and usually dynamic=True."),
    (Exception, "null bytes", "Save the file as UTF-8; it may be UTF-16."),
    (Skip, "", "Raise it inside a step. In a pipeline's body, just leave the calls out."),
    (ValueError, "values to unpack", "Unpack as many values as the step's return annotation has."),
    (TypeError, "Reference", "A step's result doesn't exist until the run. Do this inside a step."),
    (TypeError, "Step.map()", "Give the items first, and the other arguments by name."),
    (AttributeError, "'Pipeline' object", "`map` and `options` are for steps. Call it in a loop."),
    (AttributeError, "'function' object", "For `map` and `options`, mark it with @sw.step."),
]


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
    for kind, words, hint in _HINTS:
        if isinstance(error, kind) and words in str(error):
            return hint
    if isinstance(error, NameError) and error.name:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return did_you_mean(error.name, [*frame.f_locals, *frame.f_globals])
    if isinstance(error, AttributeError) and error.name:
        return did_you_mean(error.name, dir(error.obj))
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
        lacking, remedy = LeftBehind(project.root).explain(cause)
        message, hint = message + lacking, f"{_hint(error)} {remedy}".strip()
        raise UsageError(message, hint, _users_line(error, project)) from error
