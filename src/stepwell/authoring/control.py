"""This module has moved."""

from stepwell.authoring.context import Skip as Skip  # moved
