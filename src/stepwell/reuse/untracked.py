"""This module matches the paths that a step's `untracked` option leaves out of its reads."""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any


class Untracked:
    """This holds patterns as .gitignore has them. One that starts with / or ~ is absolute."""

    def __init__(self, patterns: tuple[str, ...] = ()) -> None:
        self.patterns = patterns

    def covers(self, subject: str) -> bool:
        """Tell whether a path is left out, or is a folder whose whole content is."""
        if not self.patterns or subject == ".":
            return False
        spec = _compiled(self.patterns, os.path.isabs(subject))
        return bool(spec.match_file(subject) or spec.match_file(subject.rstrip("/") + "/\0"))

    def among(self, folder: str, names: Iterable[str]) -> set[str]:
        """Return the entries of a folder that are left out."""
        start = "" if folder == "." else folder + "/"
        return {name for name in names if self.covers(start + name)} if self.patterns else set()


@cache
def _compiled(patterns: tuple[str, ...], is_absolute: bool) -> Any:
    from pathspec import GitIgnoreSpec

    spelled = (os.path.expanduser(each).removeprefix("./") for each in patterns)
    return GitIgnoreSpec.from_lines(each for each in spelled if os.path.isabs(each) == is_absolute)
