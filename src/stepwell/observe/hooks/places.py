"""This module has moved."""

from stepwell.observe.hooks.paths import STEPWELL, is_noise, is_users_code  # moved

__all__ = ["STEPWELL", "is_noise", "is_users_code"]
