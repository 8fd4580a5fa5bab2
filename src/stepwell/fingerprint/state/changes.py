from stepwell.fingerprint.state.pickles import load_changes  # moved

__all__ = ["load_changes"]
