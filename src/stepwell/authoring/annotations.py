"""This module has moved."""

from stepwell.authoring.signatures import evaluated as evaluated  # moved
from stepwell.authoring.signatures import signature_of as signature_of  # moved
