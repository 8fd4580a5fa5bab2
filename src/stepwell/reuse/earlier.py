"""This module finds a step's earlier results, which have other keys than its tasks have now."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

from stepwell.model.records import Result
from stepwell.reuse.current import CurrentState
from stepwell.reuse.tasks import RULES, Task, key_of
from stepwell.reuse.wording import read_description
from stepwell.store import trees

_MOST_VERSIONS_OF_MAP = 3


class EarlierResults:
    """This has the latest results of each step, and reads each of them from the store once."""

    def __init__(self, current: CurrentState) -> None:
        self._current, self._store = current, current.store
        self.described = cache(partial(read_description, current.store))
        self.of_step = cache(self._of_step)

    def _of_step(self, step: str) -> list[Result]:
        """List one result for each of the keys that a step had lately, newest first."""
        results = self._store.results
        found = [] if self._store.is_new else results.newest(results.history(step))
        return [each for each in found if isinstance(each, Result)]

    def former_keys(self, tasks: Sequence[Task]) -> Iterator[list[str]]:
        """Yield the keys that some tasks of one step would have had with each earlier code.

        A config that they read only a part of is taken as it was then, too.
        """
        step = tasks[0].call.node.id
        usable = [e for e in self.of_step(step) if e.rules == RULES and e.narrow_key]
        partly = self._current.narrow_keys.entries(tasks[0]) if usable else {}
        versions = {
            (each.code, *((n, e.digest) for n, e in each.inputs.items() if n in partly)): each
            for each in usable
        }
        for result in list(versions.values())[: _MOST_VERSIONS_OF_MAP if tasks[0].item else None]:
            if description := self.described(result.code):
                code = trees.digest_of(description.parts)
                then = {name: each.digest for name, each in result.inputs.items() if name in partly}
                yield [key_of(task, code, self._digests(task, then)) for task in tasks]

    def _digests(self, task: Task, then: dict[str, str]) -> list[tuple[str, str]]:
        digest = self._current.keys.digest
        return [(name, then.get(name) or digest(value)) for name, value in task.keyed().items()]
