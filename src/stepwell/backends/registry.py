"""Finding backends by the names in stepwell.yaml."""

from functools import cache
from typing import Any

from stepwell.backends.local.target import LocalTarget
from stepwell.backends.protocol import Backend, Place
from stepwell.config.targets import Target
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest

ENTRY_POINTS = "stepwell.backends"
LOCAL = "local"


@cache
def backend_names() -> list[str]:
    from importlib.metadata import entry_points

    return [LOCAL, *sorted(entry_points(group=ENTRY_POINTS).names)]


@cache
def _registered(name: str) -> type[Backend[Any]]:
    from importlib.metadata import entry_points

    found = entry_points(group=ENTRY_POINTS, name=name)
    if not found:
        raise UsageError(
            f"there is no backend '{name}'", suggest(name, backend_names(), "backends")
        )
    try:
        kind: type[Backend[Any]] = next(iter(found)).load()
    except ImportError as error:
        hint = "Install the package that provides it again."
        raise UsageError(f"the backend '{name}' can't be loaded: {error}", hint) from error
    return kind


def target_type(name: str) -> type[Target]:
    return LocalTarget if name == LOCAL else _registered(name).target_type


def open_backend(target: Target, place: Place) -> Backend[Any] | None:
    """None for a target whose steps are forks of the driver, and so need no jobs."""
    if target.backend != LOCAL:
        return _registered(target.backend)(target, place)
    if not isinstance(target, LocalTarget):
        return None
    if target.image:
        from stepwell.backends.local.container import ContainerBackend

        return ContainerBackend(target, place)
    if target.env or target.python:
        # Much of what variables decide is settled at import, so a fork would come too late.
        from stepwell.backends.local.process import ProcessBackend

        return ProcessBackend(target, place)
    return None
