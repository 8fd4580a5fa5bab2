from stepwell.store.encoding.packer import (
    numbered,  # moved
    pack_linked,  # moved
    same_twice,  # moved
)

__all__ = ["numbered", "pack_linked", "same_twice"]
