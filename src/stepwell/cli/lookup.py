"""Reading a run's record without opening its store in this process."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from stepwell.cli.options import opened_store
from stepwell.model.records import RunRecord


def _find(profile: str | None, store: str | None, run: str) -> RunRecord:
    with opened_store(profile, store) as opened:
        return opened.journals.find(run)


def find_apart(profile: str | None, store: str | None, run: str) -> RunRecord:
    """A bucket's client starts threads, and a driver that has any can't fork."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(_find, profile, store, run).result()
