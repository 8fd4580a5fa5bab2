"""Where step calls go while a pipeline's body is traced."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from stepwell.model.options import Options

if TYPE_CHECKING:
    from stepwell.authoring.definitions import Definition
    from stepwell.model.graph import NodeKind


class Trace(Protocol):
    dynamic: bool

    def add(
        self,
        kind: "NodeKind",
        definition: "Definition",
        options: Options,
        arguments: Mapping[str, object],
        after: Sequence[object] = (),
        on_exit: bool = False,
    ) -> str:
        """Record a call with its arguments as they are now, and return the node's id."""


_active: ContextVar[Trace | None] = ContextVar("stepwell_trace", default=None)


def active_trace() -> Trace | None:
    return _active.get()


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    token = _active.set(trace)
    try:
        yield
    finally:
        _active.reset(token)
