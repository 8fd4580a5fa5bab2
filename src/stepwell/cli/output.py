"""Commands print results on standard output, and errors on standard error."""

import linecache
import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from stepwell.model import serial
from stepwell.model.errors import StepwellError, UsageError
from stepwell.model.urls import without_credentials
from stepwell.reports.text import printable, short_path


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def say_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(serial.readable(value))
    sys.stdout.flush()


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (w - _width(cell)) for cell, w in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def show_error(error: StepwellError) -> None:
    place = f"{short_path(error.where)}: " if error.where else ""
    lines = [f"error: {place}{error.message}"]
    file, _, number = error.where.rpartition(":")
    if number.isdigit() and file.endswith(".py"):
        lines += (f"    {source}" for source in _source(file, int(number)))
    lines += filter(None, [error.hint])
    with suppress(OSError):  # The exit status still tells.
        print(printable(without_credentials("\n".join(lines))), file=sys.stderr)


def unspellable(error: UnicodeEncodeError) -> UsageError:
    """Explain a name that can't be handed to the system. The text around it may be secret."""
    return UsageError(
        f"a name or a command has {error.object[error.start : error.end]!a}, "
        f"which can't be written in {error.encoding}",
        "Rename it, or use a UTF-8 locale, as with LC_ALL=C.UTF-8.",
    )


def error_json(error: StepwellError) -> dict[str, str]:
    return {key: without_credentials(getattr(error, key)) for key in ("message", "hint", "where")}


def _source(file: str, number: int) -> Iterator[str]:
    """Yield a line of source, and if it is a decorator, what that decorates."""
    with suppress(SyntaxError, UnicodeError):
        while line := linecache.getline(file, number).strip():
            yield line
            if not line.startswith("@"):
                return
            number += 1


@contextmanager
def project_output_to_stderr() -> Iterator[None]:
    """Keep what the project prints, as it is imported or traced, apart from the result."""
    from stepwell.execute.process.streams import flush_all

    flush_all()
    saved = os.dup(1)
    os.dup2(2, 1)
    stream = sys.stdout
    stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        yield
    finally:
        flush_all()
        sys.stdout = stream
        os.dup2(saved, 1)
        os.close(saved)
