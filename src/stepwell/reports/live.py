"""This module shows a running run in a terminal."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, RenderableType
from rich.live import Live
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from stepwell.model.records import RunRecord, StepRecord
from stepwell.model.units import format_seconds
from stepwell.reports import text
from stepwell.reports.progress import Progress

_MARKS = {
    "ran": ("✓", "green"),
    "reused": ("↺", "cyan"),
    "skipped": ("-", "yellow"),
    "failed": ("✗", "bold red"),
    "blocked": ("·", "red"),
    "cancelled": ("·", "yellow"),
}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_BAR_WIDTH = 24
_FRAME_SECONDS = 0.1
_DIM = Style(dim=True)


class LiveProgress(Progress):
    """The display for a terminal. Ended steps and output scroll by, and running steps stay."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._open: dict[str, StepRecord] = {}  # These steps are waiting or running.
        self._transfers: dict[str, tuple[int, int]] = {}
        self._bars: dict[str, str] = {}  # The steps are still redrawing these lines.
        self._width = 0
        self._paused = False
        # Each print draws the view again, so lines wait for the next frame.
        self._scrolling: list[Segment] = []
        self._lock = threading.RLock()
        self._live = Live(
            console=self._console,
            get_renderable=self._view,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    @contextmanager
    def showing(self, run: RunRecord) -> Iterator[None]:
        self._print(
            Text.assemble("Run ", (run.id, "bold"), f" of {text.printable(run.experiment)}")
        )
        ended = threading.Event()

        def animate() -> None:
            while not ended.wait(_FRAME_SECONDS):
                self._draw()

        self._live.start()
        threading.Thread(target=animate, name="stepwell-view", daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            self._stop()

    def step(self, step: StepRecord) -> None:
        self._width = min(max(self._width, len(step.id)), self._console.width // 3)
        if step.status not in _MARKS:
            self._open[step.id] = step
            return
        self._open.pop(step.id, None)
        self._bars.pop(step.id, None)
        heading = self._heading(step, *_MARKS[step.status], text.step_time(step))
        self._print(heading + Text(text.step_details(step), "dim"))

    def output(self, label: str, data: bytes) -> None:
        lines, redrawn = text.terminal_lines(data)
        if label in self._open:
            self._bars[label] = redrawn
        prefix = Segment(f"{text.printable(label)} │ ", _DIM)
        self._scroll(piece for line in lines for piece in (prefix, *self._pieces(line)))

    def transfer(self, label: str, done: int, total: int) -> None:
        self._transfers[label] = done, total
        if done == total:
            del self._transfers[label]

    def pause(self) -> None:
        self._paused = True
        self._stop()

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self._live.start()

    def _write(self, lines: str) -> None:
        self._print(Text(lines))

    def _pieces(self, line: str) -> Iterable[Segment]:
        """Render a line of output, keeping its colours and dropping other control codes."""
        if line.isprintable():
            return [Segment(line + "\n")]
        return Text.from_ansi(line).render(self._console, end="\n")

    def _print(self, line: Text) -> None:
        self._scroll(line.render(self._console, end="\n"))

    def _scroll(self, pieces: Iterable[Segment]) -> None:
        with self._lock:
            self._scrolling += pieces
            if not self._live.is_started:
                self._draw()

    def _draw(self) -> None:
        with self._lock, suppress(OSError):
            pieces, self._scrolling = self._scrolling, []
            if pieces:
                self._console.print(Segments(pieces), end="", crop=False)
            if self._live.is_started:
                self._live.refresh()

    def _stop(self) -> None:
        with self._lock, suppress(OSError):
            self._draw()
            self._live.stop()

    def _view(self) -> RenderableType:
        steps = list(self._open.values())
        running = [step for step in steps if step.status == "running"]
        rows = [self._row(step) for step in running]
        for label, (done, total) in list(self._transfers.items()):
            amount = f" {done / 1e6:,.0f} of {total / 1e6:,.0f} MB  {text.printable(label)}"
            rows.append(Text.assemble(("⇅ ", "blue"), self._bar(done, total), (amount, "dim")))
        shown = rows[: max(self._console.height - 2, 1)]
        rest = {"more": len(rows) - len(shown), "waiting": len(steps) - len(running)}
        if counts := text.counts_line(rest):
            shown.append(Text(f"  {counts}", "dim"))
        for row in shown:
            row.truncate(self._console.width - 1, overflow="ellipsis")
        return Text("\n").join(shown)

    def _row(self, step: StepRecord) -> Text:
        now = time.time()
        mark = _SPINNER[int(now / _FRAME_SECONDS) % len(_SPINNER)]
        elapsed = format_seconds(max(1, int(now - step.started)))
        row = self._heading(step, mark, "blue", elapsed)
        if step.items is not None:
            done = sum(step.items.values())
            counts = (f" {text.counts_line(step.items)}", "dim")
            return Text.assemble(
                row, f"{done:,}/{step.total:,} ", self._bar(done, step.total), counts
            )
        redrawn = self._bars.get(step.id)
        return row + (Text.from_ansi(redrawn) if redrawn else Text(text.step_details(step), "dim"))

    def _heading(self, step: StepRecord, mark: str, style: str, took: str) -> Text:
        return Text.assemble(
            (f"{mark} ", style),
            (f"{step.id:<{self._width}}  ", "bold"),
            (f"{step.status:<9}", style),
            f"{took:>6}  ",
        )

    def _bar(self, done: int, total: int) -> Text:
        width = min(_BAR_WIDTH, self._console.width // 5)
        filled = width * done // max(total, 1)
        return Text.assemble(("━" * filled, "blue"), ("─" * (width - filled), "dim"))
