"""What a dynamic pipeline's body has changed before a call, as a pickle for other processes."""

from collections.abc import Iterable
from typing import Any

from stepwell.fingerprint.state import process
from stepwell.fingerprint.state.caches import CACHE
from stepwell.fingerprint.state.objects import Edit, Mark
from stepwell.fingerprint.state.pickling import Reader, Writer
from stepwell.fingerprint.state.process import LOGGING, Settings
from stepwell.fingerprint.state.recording import Recorder
from stepwell.fingerprint.state.states import Loss
from stepwell.model.errors import UsageError


def dump_changes(root: str, recorder: Recorder) -> bytes:
    """It is empty if nothing has changed."""
    start = recorder.start.snapshot
    edits, by_value = start.edits_for(recorder.changed_leaves(start))
    edits = [each for each in (*start.entry_edits(), *edits) if start.path_of(each.holder)]
    edits = [each for each in edits if type(each.holder) is not CACHE]  # a step fills its own
    settings = process.changes_between(recorder.start.settings, recorder.moments[-1].settings)
    if not (edits or settings):
        return b""
    writer = Writer(root, [start], by_value)
    edits, faults = picklable(writer, edits)
    losses = [
        Loss(holder, key, f"{start.name_of(holder, key)} can't leave the dynamic pipeline: {fault}")
        for (holder, key, _), fault in faults
    ]
    return writer.trial((edits, picklable_settings(writer, settings), losses))


def load_changes(data: bytes, root: str) -> Any:
    try:
        return Reader(data, root).load()
    except Exception as error:  # any class's own code may run here
        raise UsageError(
            f"what a dynamic pipeline changed can't be given to its steps: {error}",
            "Pass it to them as an argument.",
        ) from error


def fault_of(writer: Writer, value: object) -> str:
    """Say why a value can't be pickled. It is empty if it can be."""
    try:
        writer.check(value)
    except Exception as error:  # any class's own code may run here
        return str(error) or type(error).__name__
    return ""


def picklable(writer: Writer, edits: Iterable[Edit]) -> tuple[list[Edit], list[tuple[Edit, str]]]:
    """Return the edits that can be pickled, and each of the others with the reason."""
    judged = [(edit, fault_of(writer, edit)) for edit in edits]
    return [edit for edit, fault in judged if not fault], [each for each in judged if each[1]]


def picklable_settings(writer: Writer, settings: Settings) -> Settings:
    """A log handler that belongs to one process stays behind, as it changes no result."""
    found = process.merged(settings)
    for key, value in settings.get(LOGGING, {}).items():
        if key[1] == "handlers" and value is not Mark.ABSENT:
            found[LOGGING][key] = value[0], [e for e in value[1] if not fault_of(writer, e)]
    for group, values in found.items() if fault_of(writer, found) else ():
        for name, value in values.items():
            if fault := fault_of(writer, (name, value)):
                raise UsageError(
                    f"what was set for {str(name).replace(':', '.')} ({group}) can't be sent to "
                    f"the step's process: {fault}",
                    "Set it inside the step, or at the top of a module that the step imports.",
                )
    return found
