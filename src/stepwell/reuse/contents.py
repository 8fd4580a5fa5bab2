"""Keys by the content of remote arguments, which are otherwise known by version."""

from collections.abc import Callable

from msgspec.structs import replace

from stepwell.model.values import Value
from stepwell.reuse.tasks import Keys, Task
from stepwell.store import trees
from stepwell.store.remote_files import is_remote


def remote_files(task: Task) -> list[Value]:
    return [part for value in task.keyed().values() for part in value.walk() if is_remote(part)]


def by_content(task: Task, content: Callable[[Value], str | None]) -> dict[str, Value]:
    """Its arguments as they would be with local copies, as far as their content is known."""

    def copy(part: Value) -> Value | None:
        known = is_remote(part) and content(part)
        return trees.sealed(replace(part, own=known)) if known else None

    return {name: trees.rebuilt(value, copy, "") for name, value in task.keyed().items()}


def content_key(task: Task, keys: Keys, content: Callable[[Value], str | None]) -> str | None:
    """The key that the task would have with local copies. None unless each content is known."""
    files = remote_files(task)
    if not files or not all(map(content, files)):
        return None
    return keys.key(task, by_content(task, content))
