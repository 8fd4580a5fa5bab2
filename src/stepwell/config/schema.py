"""This module makes the JSON Schema of stepwell.yaml, for editors."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stepwell.config.settings import config_type
from stepwell.config.targets import Target

_VARIABLE = {"type": "string", "pattern": r"\$\{"}


def _quantity(kind: type) -> dict[str, Any]:
    return {"type": ["string", "number"]}


def _without_defaults(kind: type[Target]) -> type:
    """Copy a target's type without defaults, since JSON can't hold a quantity."""
    fields = [
        (each.encode_name, each.type) if each.required else (each.encode_name, each.type, None)
        for each in msgspec.structs.fields(kind)
    ]
    return msgspec.defstruct(kind.__name__, fields, kw_only=True, forbid_unknown_fields=True)


def json_schema(targets: Mapping[str, type[Target]]) -> dict[str, Any]:
    kinds = [config_type(), *map(_without_defaults, targets.values())]
    (top, *references), parts = msgspec.json.schema_components(kinds, schema_hook=_quantity)
    for part in parts.values():
        for key in part.get("properties", {}).values():
            key.pop("default", None)
    for name, kind in targets.items():
        part = parts[kind.__name__]
        for key, rule in part["properties"].items():
            about = {"description": rule.pop("description")} if "description" in rule else {}
            part["properties"][key] = {"anyOf": [rule, _VARIABLE], **about}
        part["properties"]["backend"] = {"const": name}
        part["properties"]["env"]["anyOf"][0]["additionalProperties"] = {
            "type": ["string", "number", "boolean"]
        }
        if name != "local":
            part["required"] = sorted({*part.get("required", ()), "backend"})
    parts[Target.__name__] = {"anyOf": [*references, {"type": "null"}]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "stepwell.yaml",
        **top,
        "$defs": parts,
    }
