"""pydantic-settings. It copies the whole environment, and then picks its fields from the copy."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from ..interface import Adapter, VariableReader


def _fields(source: Any) -> Iterator[str]:
    present = {name.upper(): name for name in os.environ}
    for field_name, field in source.settings_cls.model_fields.items():
        for _, name, _ in source._extract_field_info(field, field_name):
            yield name if source.case_sensitive else present.get(name.upper(), name.upper())
            if source.env_nested_delimiter:
                yield f"{name.upper()}{source.env_nested_delimiter}*"


ADAPTER = Adapter(
    variable_readers=(
        VariableReader("pydantic_settings", "EnvSettingsSource", "__call__", _fields),
    ),
)
