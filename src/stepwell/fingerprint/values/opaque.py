from stepwell.fingerprint.values.introspection import nature  # moved

__all__ = ["nature"]
