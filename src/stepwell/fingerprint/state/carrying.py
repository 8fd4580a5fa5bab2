from stepwell.fingerprint.state.transfer import StateTransfer as Cargo  # moved
from stepwell.fingerprint.state.transfer import take_over  # moved

__all__ = ["Cargo", "take_over"]
