"""This module has moved."""

from stepwell.authoring.definitions import active_trace as active_trace  # moved
from stepwell.authoring.definitions import tracing as tracing  # moved
