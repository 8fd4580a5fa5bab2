"""SQLAlchemy. Its connections are no data, and its registries hold the project's classes."""

from typing import Any

from ..interface import Adapter, Traits


def _mapped_classes(registry: Any) -> object:
    """Return all mapped classes, since a relationship may name another one in a string."""
    classes = frozenset(mapper.class_ for mapper in registry.mappers)
    return classes, registry.metadata, registry.type_annotation_map, registry.constructor


ADAPTER = Adapter(
    classes={
        "Engine": Traits(opaque="connection"),
        "Connection": Traits(opaque="connection"),
        "Session": Traits(opaque="connection"),
        "QueryableAttribute": Traits(opaque="attribute of a mapped class"),
        "registry": Traits(essence=_mapped_classes),
        "ClassManager": Traits(essence=lambda manager: (manager.class_, manager.registry)),
    },
    relates_classes=True,
    only_stamps=True,
    shows_its_files=True,
)
