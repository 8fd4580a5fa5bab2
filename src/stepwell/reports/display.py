"""This module picks a run's display. It stands apart so that only a terminal loads the live one."""

import os
import sys

from stepwell.reports.progress import Progress


def choose_progress(quiet: bool = False) -> Progress:
    """Return the live view for a terminal, and plain lines for anything else."""
    if not quiet and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from stepwell.reports.live import LiveProgress

        return LiveProgress()
    return Progress(quiet)
