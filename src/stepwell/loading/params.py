"""This module has moved."""

from stepwell.loading.request import convert_params as convert_params  # moved
