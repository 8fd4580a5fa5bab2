"""Steps may meet in a file without the graph knowing, as those cut out of a script often do.

Each was rightly run or reused on what it found. But what it found depended on which came first.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path

from stepwell.model.errors import StepwellError
from stepwell.reuse import written
from stepwell.runner.graph import RunGraph
from stepwell.runner.results import NodeResults
from stepwell.store.store import Store

_MOST_OF_A_KIND = 3

# By path, these steps wrote it, each with the digests of what its tasks left there.
_Writers = dict[str, dict[str, set[str]]]
_Unordered = Callable[[str, str], bool]


def shared_file_warnings(graph: RunGraph, root: Path) -> list[str]:
    """Name the files that steps met in although neither waits for the other."""
    writers: _Writers = {}
    for step, each in graph.results.items():
        for file in each.files:
            if file.digest and not file.appended:
                writers.setdefault(file.path, {}).setdefault(step, set()).add(file.digest)
    if not writers:
        return []

    @cache
    def upstream(step: str) -> set[str]:
        return {node.id for node in graph.upstream(graph.nodes[step])}

    def unordered(one: str, other: str) -> bool:
        return one != other and one not in upstream(other) and other not in upstream(one)

    kinds = _early_reads(graph, root, writers, unordered), _clashes(writers, unordered)
    return list(chain.from_iterable(islice(kind, _MOST_OF_A_KIND) for kind in kinds))


def keep_assembled(graph: RunGraph, root: Path, store: Store) -> None:
    """Store each file that one step began and others added to, so that a hit may replace it."""
    files = [file for each in graph.results.values() for file in each.files]
    appended = {file.path for file in files if file.appended}
    begun = {file.path for file in files if file.cleared or not (file.appended or file.folder)}
    for name in filter(written.is_in_project, appended):
        if not begun.isdisjoint([name, *map(str, Path(name).parents)]):
            with suppress(OSError, StepwellError):  # Then the first step runs next time.
                status, digest = (root / name).stat(), store.digests.digest(root / name)
                if written.lacks(store, {digest: status.st_size}):
                    written.keep(root / name, store)


def _wanted(results: NodeResults, root: Path) -> set[str]:
    """Name the files that a step read, was given, or failed for want of."""
    given = {data.location for task in results.tasks for data in task.data().values()}
    missed = {
        failure.message.rpartition(": ")[2].strip("'\"").removeprefix("./")
        for failure in results.failures.values()
        if failure.message.startswith("FileNotFoundError")
    }
    return results.files_read | {path.removeprefix(f"{root}/") for path in given | missed}


def _early_reads(
    graph: RunGraph, root: Path, writers: _Writers, unordered: _Unordered
) -> Iterator[str]:
    for reader, each in graph.results.items():
        told: set[str] = set()
        for path in sorted(_wanted(each, root) & writers.keys()):
            for writer in sorted(writers[path].keys() - told):
                if unordered(reader, writer):
                    told.add(writer)
                    yield (
                        f"{reader} reads {path}, which {writer} writes, but doesn't wait for "
                        f"{writer}, so it may have used an old file. Pass it the result of "
                        f"{writer}, or call it with .options(after=[that result])."
                    )


def _clashes(writers: _Writers, unordered: _Unordered) -> Iterator[str]:
    for path, steps in sorted(writers.items()):
        first, *others = sorted(steps)
        # Steps that ran at once may seem to agree, if one's file was stored for both.
        if len(set().union(*steps.values())) > 1 or any(unordered(first, o) for o in others):
            who = f"{first} and {others[0]}" if others else f"the items of {first}"
            yield (
                f"{who} overwrite each other's {path}, which can cost reuse or mix their files "
                "up. Write it to sw.context().output_dir, which is each one's own."
            )
