"""pydantic. It compiles a schema for each model, which holds addresses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..interface import Adapter, Traits


def _type_adapter(adapter: Any) -> object:
    """Describe a `TypeAdapter`, with a number in place of each address in its schema."""
    numbers: dict[str, int] = {}

    def numbered(node: Any) -> object:
        if type(node) in (list, tuple):
            return type(node)(map(numbered, node))
        if type(node) is not dict:
            return node
        entries = {name: numbered(item) for name, item in node.items()}
        if node.get("type") == "default" and "default" in node:  # This is the user's data.
            entries["default"] = node["default"]
        for name in ("ref", "schema_ref"):
            if type(node.get(name)) is str and type(node.get("type")) is str:
                entries[name] = numbers.setdefault(node[name], len(numbers))
        return entries

    return adapter._type, adapter._config, numbered(adapter.core_schema)


def _shown_fields(model: Any, most: int) -> object:
    """Return a model's fields, but for those that its repr hides as secret or bulky."""
    hidden = {name for name, field in type(model).model_fields.items() if not field.repr}
    return {name: item for name, item in model if name not in hidden}


def _default_factories(kind: type) -> Iterator[object]:
    return (field.default_factory for field in vars(kind).get("__pydantic_fields__", {}).values())


ADAPTER = Adapter(
    classes={
        "BaseModel": Traits(
            simplify=_shown_fields,
            fields=lambda kind: getattr(kind, "model_fields", ()),
            parse=lambda kind, plain: kind.model_validate(plain),
        ),
        "Decorator": Traits(incidental=("cls_ref",)),
        "TypeAdapter": Traits(essence=_type_adapter),
    },
    field_tables=("__private_attributes__", "__pydantic_fields__"),
    derived_prefixes=("__pydantic_",),
    unstable_entries=(
        "__pydantic_core_schema__",
        "__pydantic_parent_namespace__",
        "__pydantic_serializer__",
        "__pydantic_setattr_handlers__",
        "__pydantic_validator__",
    ),
    class_factories=("pydantic.main",),
    default_factories=(_default_factories,),
    clock_relays=("pydantic",),
    shows_its_files=True,
    keeps_no_state=True,
)
