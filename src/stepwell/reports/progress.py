"""This module shows a running run as plain lines, one for each thing that happens."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from stepwell.model.records import RunRecord, StepRecord
from stepwell.reports import text

_SECONDS_BETWEEN_COUNTS = 10


class Progress:
    """The display of a run on standard error, which the driver tells of all that happens.

    This one writes plain lines, and `LiveProgress` extends it for terminals. With `quiet`, only
    warnings and the closing report of a failure are written.
    """

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._statuses: dict[str, str] = {}
        self._last_said: dict[str, float] = {}

    @contextmanager
    def showing(self, run: RunRecord) -> Iterator[None]:
        """Announce the run, and keep the display up while the block runs."""
        self.notice(f"Run {run.id} of {run.experiment}")
        yield

    def step(self, step: StepRecord) -> None:
        """Show a step whose record has changed."""
        changed = self._statuses.get(step.id, "waiting") != step.status
        self._statuses[step.id] = step.status
        if self._is_due(step.id, changed) and step.status != "waiting":
            details = text.step_details(step, with_reasons=changed and step.status == "running")
            details = "; ".join(filter(None, [text.step_time(step) if changed else "", details]))
            self.notice(f"{step.status:<9} {step.id}" + (f"  ({details})" if details else ""))

    def output(self, label: str, data: bytes) -> None:
        """Show what the step or item with this label has printed."""
        lines, redrawn = text.terminal_lines(data)
        if redrawn and self._is_due(f"{label} |", f"{label} |" not in self._last_said):
            lines.append(redrawn)
        if lines and not self._quiet:
            prefix = f"{text.printable(label)} | "
            self._write("\n".join(prefix + line for line in lines))

    def transfer(self, label: str, done: int, total: int) -> None:
        """Show how many bytes of a download or upload are done. Any thread may call it."""
        if done < total and self._is_due(label, label not in self._last_said):
            self.notice(f"{label}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB")

    def notice(self, line: str) -> None:
        if not self._quiet:
            self._write(text.printable(line))

    def warn(self, line: str) -> None:
        self._write(f"warning: {text.printable(text.short_path(line))}")

    def pause(self) -> None:
        """Leave the terminal to a debugger. Plain lines are never in its way."""

    def resume(self) -> None:
        """Take the terminal back."""

    def conclude(self, run: RunRecord, steps: Sequence[StepRecord]) -> None:
        """Write the closing report."""
        if not self._quiet or run.status != "succeeded":
            report = text.closing_report(run, steps)
            self._write("\n".join([*report, *([""] if report else []), text.run_line(run)]))

    def _is_due(self, subject: str, changed: bool) -> bool:
        """Tell whether to write about the subject: on a change, and else only now and then."""
        now = time.monotonic()
        due = changed or now - self._last_said.get(subject, now) >= _SECONDS_BETWEEN_COUNTS
        if due:
            self._last_said[subject] = now
        return due

    def _write(self, lines: str) -> None:
        # A reader that went away, as `head` does, is no reason to lose a run.
        with suppress(OSError):
            sys.stderr.write(lines + "\n")
            sys.stderr.flush()
