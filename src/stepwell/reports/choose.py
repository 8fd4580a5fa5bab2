"""A terminal gets the live view, and anything else plain lines."""

import os
import sys

from stepwell.reports.progress import Progress


def choose_progress(quiet: bool = False) -> Progress:
    if not quiet and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from stepwell.reports.live import LiveProgress

        return LiveProgress()
    return Progress(quiet)
