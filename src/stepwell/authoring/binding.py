"""This module has moved."""

from stepwell.authoring.signatures import caller as caller  # moved
from stepwell.authoring.signatures import named_parameters as named_parameters  # moved
