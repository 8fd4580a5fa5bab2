"""Keys by the content of remote arguments, which are otherwise known by version."""

from collections.abc import Callable

from msgspec.structs import replace

from stepwell.model.values import Value
from stepwell.reuse.tasks import Keys, Task
from stepwell.store import trees
from stepwell.store.remote_files import is_remote


def remote_files(task: Task) -> list[Value]:
    return [part for value in task.keyed().values() for part in value.walk() if is_remote(part)]


def content_key(task: Task, keys: Keys, content: Callable[[Value], str | None]) -> str | None:
    """The key that the task would have with local copies. None unless each content is known."""
    files = remote_files(task)
    if not files or not all(map(content, files)):
        return None

    def by_content(part: Value) -> Value | None:
        return trees.sealed(replace(part, own=content(part))) if is_remote(part) else None

    arguments = {name: trees.rebuilt(v, by_content, "") for name, v in task.keyed().items()}
    return keys.key(task.call, task.code, arguments)
