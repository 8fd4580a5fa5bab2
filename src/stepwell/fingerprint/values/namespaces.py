from stepwell.fingerprint.values.introspection import (
    MISSING,  # moved
    closure_of,  # moved
    global_value,  # moved
    namespace_of,  # moved
)

__all__ = ["MISSING", "closure_of", "global_value", "namespace_of"]
