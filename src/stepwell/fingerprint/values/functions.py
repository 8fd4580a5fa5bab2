from stepwell.fingerprint.values.introspection import (
    cells_of,  # moved
    given_name,  # moved
    nested_code,  # moved
)

__all__ = ["cells_of", "given_name", "nested_code"]
