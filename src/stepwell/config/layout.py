"""A layout is the template that says where each step's folder lies in the store."""

import re

from stepwell.model.errors import UsageError
from stepwell.model.names import folder_name, suggest

DEFAULT_LAYOUT = "runs/{experiment}/{run_id}/{step_id}"
_FIELDS = ("experiment", "run_id", "step_id", "step_name")
_FIELD = re.compile(r"\{([^{}]*)\}")


def check_layout(layout: str, where: str) -> None:
    used = _FIELD.findall(layout)
    for field in used:
        if field not in _FIELDS:
            raise UsageError(
                f"layout has the unknown field {{{field}}}",
                suggest(field, _FIELDS, "fields"),
                where,
            )
    example = f"For example: {DEFAULT_LAYOUT}"
    if not {"run_id", "step_id"} <= set(used):
        message = "layout needs {run_id} and {step_id}, or steps would overwrite each other"
        raise UsageError(message, example, where)
    parts = layout.removesuffix("/").split("/")
    if any(part in ("", ".", "..") for part in parts) or re.search("[{}]", _FIELD.sub("", layout)):
        raise UsageError(f"layout {layout!r} isn't a path within the store", example, where)


def step_folder(layout: str, reserved: str, **fields: str) -> str:
    """Fill a layout in, and keep clear of `reserved`, the store's own top folder."""
    folder = _FIELD.sub(lambda field: folder_name(fields[field[1]]), layout.removesuffix("/"))
    # A name that already has the added underscore gets another, so the two stay apart.
    top = folder.partition("/")[0].casefold()
    is_taken = top.endswith(reserved) and not top.removesuffix(reserved).strip("_")
    return f"_{folder}" if is_taken else folder
