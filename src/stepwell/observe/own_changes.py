"""Which of a task's reads it has outdated itself, as when it fills a cache or adds a log folder."""

import os
from collections.abc import Iterable

from stepwell.model.reads import ABSENT, Read
from stepwell.observe import states
from stepwell.observe.history import Histories
from stepwell.observe.hooks.journal import Event
from stepwell.observe.hooks.paths import names_in
from stepwell.observe.scope import Scope


class OwnChanges:
    def __init__(self, events: list[Event], scope: Scope) -> None:
        self._scope = scope
        self._histories = Histories(events)
        self._altered = {p for p, each in self._histories.items() if each.altered_at is not None}
        self._folders = set(map(os.path.dirname, self._altered))

    def may_explain(self, read: Read) -> bool:
        """Whether the task has written to the path or the folder that this read describes."""
        if read.kind not in ("listing", "glob"):
            return self.has_written(read)
        path = place_of(read, self._scope)
        return path in self._folders or path in self._altered

    def has_written(self, read: Read) -> bool:
        is_of_a_path = read.kind in ("file", "path", "size", "link", "filled")
        return is_of_a_path and self._scope.locate(read.subject) in self._altered

    def consumed(self, changed: Iterable[str]) -> list[Read]:
        """Of the inputs that changed while it ran, those that it changed. They have no state."""
        found = []
        for subject in changed:
            path = self._scope.locate(subject)
            if path in self._folders and os.path.isdir(path):
                found += [Read("listing", subject, "")] if self._explain_listings(path) else []
            elif path in self._altered:
                found.append(Read("file", subject, ""))
        return found

    def kind_to_check(self, read: Read) -> str:
        """The content of a file that it has made matters only if it has read that."""
        history = self._histories.get(self._scope.locate(read.subject))
        return "file" if read.state == ABSENT and history and history.read_back else read.kind

    def _explain_listings(self, folder: str) -> bool:
        history = self._histories.get(folder)
        now = states.visible(folder, names_in(folder) or (), self._scope)
        return all(
            f"{folder}/{name.rstrip('/')}" in self._altered
            for listing in (history.listings if history else ())
            for name in now ^ states.visible(folder, listing.names, self._scope)
        )


def place_of(read: Read, scope: Scope) -> str:
    """The file or the folder whose change would outdate the read."""
    path = scope.locate(read.subject)
    return os.path.dirname(path) if read.kind == "glob" else path
