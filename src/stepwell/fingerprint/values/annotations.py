"""The annotations of a class or function, which from Python 3.14 on are worked out on demand."""

import sys
from typing import Any

# Where a class keeps them, the function that makes them, and the namespace which that sees.
ANNOTATION_ENTRIES = frozenset(
    {"__annotations__", "__annotations_cache__", "__annotate__", "__annotate_func__"}
    | {"__classdictcell__"}
)


def annotations_of(definition: Any) -> dict[str, object]:
    """Names that aren't defined, as under `TYPE_CHECKING`, come as text."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        try:
            return get_annotations(definition)
        except Exception:  # the annotations are the user's code
            return get_annotations(definition, format=Format.STRING)
    if isinstance(definition, type):
        found = vars(definition).get("__annotations__")
    else:
        found = definition.__annotations__
    return dict(found) if isinstance(found, dict) else {}
