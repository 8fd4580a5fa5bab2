"""This module has moved."""

from stepwell.loading.checks import users_mistakes as users_mistakes  # moved
