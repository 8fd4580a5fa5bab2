from stepwell.store.encoding.packer import (
    INLINE_BYTES,  # moved
    Packer,  # moved
    is_encoded,  # moved
    select,  # moved
    unpack,  # moved
)

__all__ = ["INLINE_BYTES", "Packer", "is_encoded", "select", "unpack"]
