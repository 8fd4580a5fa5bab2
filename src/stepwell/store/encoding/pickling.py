from stepwell.store.encoding.pickler import dump  # moved

__all__ = ["dump"]
