"""Noting when a step's checkpoints and outputs are complete, since closing a file isn't traced.

What the step reads after that can't have led to them.
"""

import re
from typing import Any

from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.paths import Emit, State, look

# They lie in a folder store, or for a bucket in the user's cache.
_OWN = re.compile(r"/(_store/local|stepwell(-\d+)?)/(checkpoints|outputs)/")
_MOST_FILES = 8
_MOST_LOOKS = 20


class Saves:
    """Passes events on, each after a look at the saved files that have changed since the last."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._recent: dict[str, State] = {}
        self._looks = 0

    def add(self, op: str, path: str, detail: Any) -> None:
        if self._looks:
            self._looks -= 1
            for saved, before in self._recent.items():
                if (state := look(saved)) and state != before:
                    self._recent[saved] = state
                    self._emit(Op.LOOK, saved, state)
        if op in (Op.CREATE, Op.UPDATE, Op.APPEND) and _OWN.search(path):
            self._recent.pop(path, None)
            self._recent = dict([*self._recent.items(), (path, None)][-_MOST_FILES:])
            self._looks = _MOST_LOOKS
        self._emit(op, path, detail)
