from stepwell.store.encoding.packer import MAX_PARTS  # moved

__all__ = ["MAX_PARTS"]
