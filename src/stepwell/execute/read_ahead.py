"""Hashes the files that a task reads while it still runs, so that its result needn't wait."""

import threading
from contextlib import closing, suppress
from pathlib import Path

from stepwell.observe.hooks.journal import EventJournal, Op
from stepwell.observe.hooks.paths import FILE
from stepwell.reuse.current import CurrentState
from stepwell.reuse.tasks import Task

_PAUSE_SECONDS = 0.02


class ReadAhead:
    """A thread follows a batch's journal, and fills the caches that the recorder will ask."""

    def __init__(self, current: CurrentState, journal: Path, start: int, task: Task) -> None:
        self._current, self._task = current, task
        self._journal = EventJournal(str(journal), private=True)
        self._journal.skip(start)
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="stepwell-hash", daemon=True)
        self._thread.start()

    def stop(self, *, wait: bool) -> None:
        """With `wait`, a file that is half hashed is finished, as the recorder will need it."""
        self._is_over.set()
        if wait:
            self._thread.join()

    def _follow(self) -> None:
        current, untracked, scope = self._current, self._task.untracked, self._current.machine.scope
        seen: set[str] = set()
        with closing(self._journal):
            current.libraries.reads(self._task.code.modules)
            while not self._is_over.wait(_PAUSE_SECONDS):
                for op, path, state in self._journal.read_new():
                    if self._is_over.is_set():
                        return
                    if op not in (Op.READ, Op.CREATE, Op.UPDATE, Op.APPEND) or path in seen:
                        continue
                    seen.add(path)
                    counts = not scope.ignores(path) or scope.is_cached_model(path)
                    if op == Op.READ and state and state[0] == FILE and counts:
                        with suppress(OSError):
                            if not (untracked.patterns and untracked.covers(scope.subject(path))):
                                current.store.digests.digest(path)
