"""A run in a terminal: finished steps and output scroll by, and running ones stay in view."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from stepwell.display import text
from stepwell.display.progress import Progress
from stepwell.model.durations import format_seconds
from stepwell.model.records import RunRecord, StepRecord

_MARKS = {
    "ran": ("✓", "green"),
    "reused": ("↺", "cyan"),
    "skipped": ("-", "yellow"),
    "failed": ("✗", "bold red"),
    "blocked": ("·", "red"),
    "cancelled": ("·", "yellow"),
}
_BAR_WIDTH = 24


class LiveProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._open: dict[str, StepRecord] = {}
        self._transfers: dict[str, tuple[int, int]] = {}
        self._bars: dict[str, str] = {}  # lines that their steps are still redrawing
        self._width = 0
        self._spinner = Spinner("dots", style="blue")
        self._paused = False
        self._live = Live(
            console=self._console,
            get_renderable=self._view,
            transient=True,
            refresh_per_second=10,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    @contextmanager
    def showing(self, run: RunRecord) -> Iterator[None]:
        self._print(
            Text.assemble("Run ", (run.id, "bold"), f" of {text.printable(run.experiment)}")
        )
        self._live.start()
        try:
            yield
        finally:
            with suppress(OSError):
                self._live.stop()

    def step(self, step: StepRecord) -> None:
        self._width = min(max(self._width, len(step.id)), 32)
        if step.status not in _MARKS:
            self._open[step.id] = step
            return
        self._open.pop(step.id, None)
        self._bars.pop(step.id, None)
        mark, style = _MARKS[step.status]
        self._print(
            Text.assemble(
                (f"{mark} ", style),
                (f"{step.id:<{self._width}}  ", "bold"),
                (f"{step.status:<9}", style),
                f"{text.step_time(step):>6}  ",
                (text.step_details(step), "dim"),
            )
        )

    def output(self, label: str, data: bytes) -> None:
        *lines, open_line = data.decode(errors="replace").replace("\r\n", "\n").split("\n")
        step = label.partition("[")[0]
        self._bars.pop(step, None)
        if open_line.endswith("\r"):
            self._bars[step] = open_line.rstrip("\r").rpartition("\r")[2]
        elif open_line:
            lines.append(open_line)
        if lines:
            prefix = Text(f"{text.printable(label)} │ ", "dim")
            shown = (Text.from_ansi(line.rpartition("\r")[2]) for line in lines)
            self._print(Text("\n").join(Text.assemble(prefix, line) for line in shown))

    def transfer(self, label: str, done: int, total: int) -> None:
        self._transfers[label] = done, total
        if done == total:
            del self._transfers[label]

    def pause(self) -> None:
        self._paused = True
        self._live.stop()

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self._live.start()

    def _write(self, lines: str) -> None:
        self._print(Text(lines))

    def _print(self, line: Text) -> None:
        with suppress(OSError):
            self._console.print(line)

    def _view(self) -> RenderableType:
        view = Table.grid(padding=(0, 1))
        for _ in range(5):
            view.add_column(no_wrap=True)
        steps = list(self._open.values())
        running = [step for step in steps if step.status == "running"]
        for step in running:
            view.add_row(*self._row(step))
        for label, (done, total) in list(self._transfers.items()):
            bar = ProgressBar(total, done, _BAR_WIDTH)
            amount = Text(
                f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB  {text.printable(label)}", "dim"
            )
            view.add_row("⇅", "", "", bar, amount)
        if waiting := len(steps) - len(running):
            view.add_row("", Text(f"{waiting:,} waiting", "dim"))
        return view

    def _row(self, step: StepRecord) -> list[RenderableType]:
        elapsed = Text(format_seconds(max(1, int(time.time() - step.started))))
        row: list[RenderableType] = [self._spinner, Text(step.id, "bold"), elapsed]
        if step.items is None:
            redrawn = self._bars.get(step.id)
            details = Text.from_ansi(redrawn) if redrawn else Text(text.step_details(step), "dim")
            return [*row, "", _clipped(details, self._console.width - self._width - 12)]
        done = sum(step.items.values())
        counts = Text(f"{done:,}/{step.total:,}  {text.counts_line(step.items)}", "dim")
        return [*row, ProgressBar(step.total, done, _BAR_WIDTH), counts]


def _clipped(line: Text, width: int) -> Text:
    line.truncate(max(width, 10), overflow="ellipsis")
    return line
