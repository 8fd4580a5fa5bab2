"""This module finds backends by the names in stepwell.yaml."""

from typing import Any

from stepwell.backends.local.target import LocalTarget
from stepwell.backends.protocol import Backend, Place
from stepwell.config.targets import Target
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest
from stepwell.model.plugins import load_plugin, plugin_names

LOCAL = "local"


def backend_names() -> list[str]:
    return [LOCAL, *plugin_names("backends")]


def _registered(name: str) -> type[Backend[Any]]:
    if name not in backend_names():
        raise UsageError(
            f"there is no backend '{name}'", suggest(name, backend_names(), "backends")
        )
    kind: type[Backend[Any]] = load_plugin("backends", name)
    return kind


def target_type(name: str) -> type[Target]:
    return LocalTarget if name == LOCAL else _registered(name).target_type


def open_backend(target: Target, place: Place) -> Backend[Any] | None:
    """Return the target's backend, or None if its steps are forks and so need no jobs."""
    backend = _for_one_node(target, place)
    if backend is None or target.nodes == 1 or backend.starts_nodes:
        return backend
    from stepwell.backends.gangs import GangBackend

    return GangBackend(backend)


def _for_one_node(target: Target, place: Place) -> Backend[Any] | None:
    if target.backend != LOCAL:
        return _registered(target.backend)(target, place)
    if not isinstance(target, LocalTarget):
        return None
    if target.image and not target.uses_apptainer:
        from stepwell.backends.local.container import ContainerBackend

        return ContainerBackend(target, place)
    if target.env or target.python or target.image or target.has_packages or target.nodes > 1:
        # Much of what variables decide is fixed at import, so a fork would come too late.
        from stepwell.backends.local.process import ProcessBackend

        return ProcessBackend(target, place)
    return None
