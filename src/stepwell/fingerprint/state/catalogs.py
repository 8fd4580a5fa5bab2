from stepwell.fingerprint.state.objects import is_database as is_catalog  # moved

__all__ = ["is_catalog"]
