"""This module has moved."""

from stepwell.runner.traced import needed_modules as needed_modules  # moved
