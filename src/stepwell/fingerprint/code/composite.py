from stepwell.fingerprint.code.objects import Composite, Ingredient  # moved

__all__ = ["Composite", "Ingredient"]
