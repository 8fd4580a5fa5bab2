from stepwell.fingerprint.distributions import InstalledLibraries as Libraries  # moved

__all__ = ["Libraries"]
