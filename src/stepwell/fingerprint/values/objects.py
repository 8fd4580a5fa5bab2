from stepwell.fingerprint.values.splitters import own_attributes  # moved

__all__ = ["own_attributes"]
