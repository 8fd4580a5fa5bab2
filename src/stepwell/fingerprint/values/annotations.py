from stepwell.fingerprint.values.introspection import (
    ANNOTATION_ENTRIES,  # moved
    annotations_of,  # moved
)

__all__ = ["ANNOTATION_ENTRIES", "annotations_of"]
