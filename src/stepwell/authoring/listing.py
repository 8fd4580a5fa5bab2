"""`sw.files` gives a listing, which is made when the run reaches it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from stepwell.authoring.callsite import call_site, located, mistake
from stepwell.authoring.data import Dir, File
from stepwell.authoring.definitions import active_trace
from stepwell.authoring.references import Reference
from stepwell.model.options import names
from stepwell.model.urls import is_url


class Listing(Sequence[File]):
    """A list of files that isn't made yet, since earlier steps may still write them.

    In a pipeline it becomes a node of the graph. Anywhere else it is made on first use.
    """

    def __init__(self, where: object, include: Sequence[str], exclude: Sequence[str]) -> None:
        self._arguments = {"where": where, "include": list(include), "exclude": list(exclude)}
        self._where = call_site()
        self._files: list[File] | None = None

    def _listed(self) -> list[File]:
        where: Any = self._arguments["where"]
        trace = active_trace()
        if isinstance(where, Reference) or (trace and not trace.dynamic):
            raise mistake(
                "`for`, `if` and indexing need the files, which aren't listed until the run",
                "Use step.map(sw.files(...)), or pass the listing to a step or to a pipeline "
                "marked @sw.pipeline(dynamic=True).",
            )
        if self._files is None:
            self._files = self._list(where)
        return self._files

    def _list(self, where: str | Dir) -> list[File]:
        from stepwell.filesystems.patterns import Pattern, list_local

        filters: Any = self._arguments["include"], self._arguments["exclude"]
        text = str(where)
        pattern = Pattern(text, *filters, literal=isinstance(where, Dir))
        if not is_url(text):
            return [File(path) for path in list_local(pattern, Path.cwd())]
        from stepwell.filesystems.remote import Remote

        return [File(file.url) for file in Remote().list(pattern)]

    def __getitem__(self, index: Any) -> Any:
        return self._listed()[index]

    def __iter__(self) -> Iterator[File]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())

    def __reduce__(self) -> tuple[Any, ...]:
        return Listing, tuple(self._arguments.values())

    def __repr__(self) -> str:
        return f"files({self._arguments['where']!r})"


class FileSelection(Listing):
    """A listing by another tool's rules, which a format passes to a step.

    It takes the files under a folder or a prefix whose relative paths have one of the `starts` and
    match a regular expression. It gives a list: of the `files`, each named by its relative path; of
    one `folder` that holds them, if there are any; or of their `count`.
    """

    def __init__(
        self,
        where: str,
        starts: Sequence[str],
        matching: str,
        gives: Literal["files", "folder", "count"],
    ) -> None:
        super().__init__(where, (), ())
        self._arguments = {
            "where": where,
            "starts": list(starts),
            "matching": matching,
            "gives": gives,
        }


def files(
    where: "str | os.PathLike[str] | Dir",
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
) -> Sequence[File]:
    """List the files that match a glob, or lie under a folder, prefix or upstream `Dir`, by path.

    `*` stays within a folder and `**` crosses folders, on every store.
    """
    if isinstance(where, File) or not isinstance(where, str | os.PathLike | Reference):
        raise mistake(
            f"sw.files needs a glob, a folder or a Dir, not {where!r}",
            'For example: sw.files("data/*.csv") or sw.files("s3://bucket/eval/").',
        )
    with located():
        filters = names(include or (), "include"), names(exclude or (), "exclude")
    return Listing(where if isinstance(where, Dir | Reference) else os.fspath(where), *filters)
