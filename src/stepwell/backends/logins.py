from stepwell.backends.image_registry import TOKEN_USER as TOKEN_USER  # moved
from stepwell.backends.image_registry import machine_logins as from_this_machine  # moved

__all__ = ["TOKEN_USER", "from_this_machine"]
