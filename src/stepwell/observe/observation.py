"""What a task process saw of one step call, before anything is hashed."""

from typing import Any

from msgspec import Struct

from stepwell.model.reads import Uncheckable


class Appended(Struct):
    """The bytes of a file that a task added."""

    spans: list[list[int]]  # where each starts and ends, and if it is exact, its CRC
    is_exact: bool  # else they are all that anybody added meanwhile


class Observation(Struct):
    """It holds the values of environment variables, so it must never reach the store."""

    events: list[tuple[str, str, Any]] = []  # on paths that may count, in order
    appended: dict[str, Appended] = {}
    env: dict[str, str | None] = {}  # as they were when the step began
    reads: list[tuple[str, str, Any]] = []  # Hooks noted the kind, subject and finding of each.
    uncheckable: list[Uncheckable] = []
    search_path: list[str] = []  # the folders of PATH
    libraries: list[str] = []
    imported: list[str] = []
    watched_seconds: float = 0.0
    shareable: bool = True
    spawned_python: bool = False  # a worker pool imported the project from disk

    def summary(self) -> list[object]:
        """Return plain data that stays the same while the task reads and writes nothing new."""
        paths = sorted({(op, path) for op, path, _ in self.events})
        others = [*map(repr, self.uncheckable), *map(repr, self.reads)]
        return [paths, list(self.env), others, self.libraries, self.imported]
