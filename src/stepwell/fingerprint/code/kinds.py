from stepwell.fingerprint.code.objects import class_name  # moved
from stepwell.fingerprint.values.introspection import MISSING, texts_in  # moved

__all__ = ["MISSING", "class_name", "texts_in"]
